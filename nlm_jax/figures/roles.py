"""One colour for each role, in every figure. The first three are the explorer's too."""

from nlm_jax.report.style import BLUE, ORANGE

QUERY, KEY, VALUE = "#B0468C", "#D68A00", "#008C66"
ATTENTION = BLUE  # scores, weights, and what they mix
TOKEN = "#5F7385"  # a token, and its vector between the layers
POSITION = "#8C6D46"
FEED_FORWARD = "#7560C8"
OUTPUT = ORANGE  # what a model predicts, or what is new in a frame
PLAIN = "#8A8A8A"  # what has no role of its own
FAINT = "#595959"  # the text of asides
