"""One colour for each role, in every figure. The first three are the explorer's too."""

from nlm_jax.report.style import BLUE, INK, ORANGE, SKY

QUERY, KEY, VALUE = "#B0468C", "#D68A00", "#008C66"
ATTENTION = BLUE  # scores, weights, and what they mix
TOKEN = "#5F7385"  # a token, and its vector between the layers
POSITION = "#8C6D46"
FEED_FORWARD = "#7560C8"
OUTPUT = ORANGE  # what a model predicts, and nothing else
MARK = INK  # what is new in a frame, or picked out
PLAIN = "#8A8A8A"  # what has no role of its own
ALIKE = (BLUE, SKY, "#1F3A5F")  # for several things of one role, such as heads
FAINT = "#595959"  # the text of asides
