"""The one trainer. It knows the Task protocol, and no model."""
