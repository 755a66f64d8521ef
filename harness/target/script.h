/* script.h: a Python script that shows a server's divergence without detcheck. */
#ifndef DC_SCRIPT_H
#define DC_SCRIPT_H

#include "harness/target/target.h"

/* All its jobs have the same vars. */
void dc_server_script(dc_text *out, const dc_scenario *scenario, const dc_repro_jobs *script);

#endif
