/* Usage: check-ptx FILE...  Fails if a kernel uses anything outside the simulator's table. */
#include "base/file.h"
#include "tools/gpusim/gpusim.h"

#include <stdio.h>

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        dc_text text = { 0 };
        dc_error err;
        dc_status st = dc_file_read(&text, argv[i], 1 << 28, &err);
        int n_kernels = st == DC_OK ? gpusim_check_ptx(text.bytes) : 0;
        free(text.bytes);
        if (n_kernels > 0) continue;
        fprintf(stderr, "%s: %s\n", argv[i],
                st != DC_OK ? err.message
                : n_kernels ? gpusim_fault()
                            : "no kernel");
        return 1;
    }
    return 0;
}
