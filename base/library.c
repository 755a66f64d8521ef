#include "base/library.h"

#include <dlfcn.h>
#include <string.h>

void *dc_library_open(void *functions, const char *file, const dc_symbol *symbols, dc_error *err)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library) dc_error_set(err, "%s", dlerror());
    for (; library && symbols->name; symbols++) {
        void *address = dlsym(library, symbols->name);
        memcpy((char *)functions + symbols->offset, &address, sizeof address);
        if (address) continue;
        dc_error_set(err, "%s is too old: it lacks %s", file, symbols->name);
        return NULL;
    }
    return library;
}
