/* verdicts.h: what the suites that hold detcheck to the right verdict share. */
#ifndef DC_VERDICTS_H
#define DC_VERDICTS_H

#include "tests/sandbox.h"

#define GREEDY TINY "prompts: [What is deep learning?]\ngenerate: {max_tokens: 4}\n"

const json_t *first_finding(command c);
int count_findings(command c, const char *class);
const char *headline(command c);
const char *json_text_at(const json_t *value, const char *path); /* such as "[1, 8]" */

/* The start of a command's argv, as a YAML list has it: a script of tests/mock, IN and OUT. */
const char *mock(const char *script);

void trace(const char *folder, const char *arguments); /* of GREEDY, which it saves as t.yaml */
command diff(const char *arguments);

/* Writes a trace with those taps. A name that ends in + is that tap, moved by `drift`. `order` is
 * the metadata's, or "" for none. */
void write_taps(const char *file, const char *drift, const char *order, const char *names);

#endif
