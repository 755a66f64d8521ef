/* reply.h: from a server's reply to an answer, as answer.h has those. All that a caller can see of
 * it is kept, but for ids and times, which are fresh by design. */
#ifndef DC_REPLY_H
#define DC_REPLY_H

#include "base/json.h"

/* JSON as servers write it: with NaN, with a NUL in a key, with half a surrogate pair. Or NULL. */
json_t *dc_reply_parse(const char *bytes, size_t size, json_error_t *cause);

/* `route` is one of apis.yaml. Fails if the reply does not fit it, or contradicts itself. */
dc_status dc_reply_read(json_t **answer, const json_t *route, const json_t *reply, dc_error *err);

#endif
