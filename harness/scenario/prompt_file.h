/* prompt_file.h: files with one prompt a row: .txt, .jsonl, .json, or .csv of token ids. */
#ifndef DC_PROMPT_FILE_H
#define DC_PROMPT_FILE_H

#include "harness/scenario/node.h"

/* Gives a list of prompts in the form that they have in a scenario. What is skipped gets a note. */
dc_status dc_prompt_file_read(dc_node **out, dc_document *document, dc_strings *notes,
                              const char *path, dc_error *err);

#endif
