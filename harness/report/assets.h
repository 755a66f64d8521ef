/* assets.h: the files of assets/, as they were at build time. */
#ifndef DC_ASSETS_H
#define DC_ASSETS_H

#include "base/text.h"

DC_NONNULL const char *dc_asset(const char *name); /* which must exist */

/* Adds a Content-Security-Policy under which a page can load nothing, and can use no style or
 * script but page.css and page.js. */
void dc_asset_add_policy(dc_text *out);

#endif
