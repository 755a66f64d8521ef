/* commit.h: the commit that a check is about, for the history of a nightly job. */
#ifndef DC_COMMIT_H
#define DC_COMMIT_H

#include "base/json.h"

/* DETCHECK_COMMIT if that is set; else the head of the git repository that holds `folder`; else
 * NULL. */
json_t *dc_commit_of(const char *folder);

#endif
