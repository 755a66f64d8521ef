/* The fuzz target for the reader of PTX. It parses kernels, and runs none. */
#include "base/mem.h"
#include "tools/gpusim/gpusim.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    char *text = dc_strndup((const char *)bytes, size);
    gpusim_check_ptx(text);
    free(text);
    return 0;
}
