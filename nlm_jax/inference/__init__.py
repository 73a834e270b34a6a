"""Running a module over many texts: outputs, vectors, explanations, scores and new text."""
