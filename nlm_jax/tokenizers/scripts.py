"""The scripts that are written without spaces, as ranges for regular expressions."""

IDEOGRAPHS = "\u3400-\u9fff"
OTHER_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff"  # Thai to Myanmar, Khmer and kana
UNSPACED = IDEOGRAPHS + OTHER_UNSPACED
PUNCTUATION = r"!-/:-@\[-`{-~"  # ASCII's, since \w would cut Hindi's words at their vowel signs
# A word, a punctuation mark, or one character of a script that has no spaces.
WORD = rf"[^\s{PUNCTUATION}{UNSPACED}]+|\S"
