"""Names the ranges of characters that the rules for text tell apart. Each goes inside a pattern's square brackets."""

HAN = "\u3400-\u4dbf\u4e00-\u9fff"
KANA = "\u3040-\u30ff"
HANGUL = "\uac00-\ud7af"
THAI = "\u0e00-\u0eff"  # and Lao, which is spaced in the same way
WIDE = f"\u3000-\u303f{KANA}{HAN}\uff00-\uffef"  # Chinese and Japanese, with their punctuation
UNSPACED = HAN + KANA + HANGUL + THAI  # No space need follow a word of these.
MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0980-\u0dff"  # parts of words that \w leaves out
