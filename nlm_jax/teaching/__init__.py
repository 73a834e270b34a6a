"""What a lecturer hands out or shows, made from the figures and the ops: decks and worksheets."""
