/* record.h: the few things in a result that steer more than words: an exit status, and names of
 * files. They come from a file that anybody may have written, so they are checked here. */
#ifndef DC_REPORT_RECORD_H
#define DC_REPORT_RECORD_H

#include "base/json.h"

/* Of a result, or an entry of a history. What is no exit status counts as an error. */
int dc_record_status(const json_t *record);

/* The name of the repro or the op's tensors. NULL unless it is a plain name of the right kind. */
const char *dc_record_repro(const json_t *finding);
const char *dc_record_tensors(const json_t *finding);
const char *dc_record_script(const json_t *finding);

/* Both, of all findings, as the keys of a new object. */
json_t *dc_record_files(const json_t *result);

/* A scenario's folder under an index: its name, or a stand-in for one that cannot be used. */
DC_NONNULL char *dc_record_folder(const char *scenario);

#endif
