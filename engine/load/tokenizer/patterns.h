/* patterns.h: the regular expressions by which byte-level tokenizers split a text into words, for
 * the files that name their tokenizer and do not describe it. */
#ifndef DC_PATTERNS_H
#define DC_PATTERNS_H

#define DC_CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define DC_LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define DC_SIGNS " ?[^\\s\\p{L}\\p{N}]+"
#define DC_SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define DC_UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define DC_LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define DC_CASED(upper, lower, end) \
    DC_LEAD upper "*" lower "+" end "|" DC_LEAD upper "+" lower "*" end

#define DC_GPT2_WORDS "'(?:[stmd]|re|ve|ll)| ?\\p{L}+| ?\\p{N}+|" DC_SIGNS "|\\s+(?!\\S)|\\s+"
#define DC_GPT4_WORDS(digits) \
    DC_CONTRACTION "|" DC_LEAD "\\p{L}+|" digits "|" DC_SIGNS "[\\r\\n]*|" DC_SPACES

#endif
