/* Files are mapped, and ASan does not see a read beyond a file's end unless it leaves the page. The
 * linker sends our calls here, which forbid the rest of that page. */
#include "tools/fuzz/fuzz.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

__typeof__(mmap) real_mmap __asm__("__real_mmap"), guarded_mmap __asm__("__wrap_mmap");
__typeof__(munmap) real_munmap __asm__("__real_munmap"), guarded_munmap __asm__("__wrap_munmap");

static size_t rest_of_page(size_t size)
{
    return -size % (size_t)getpagesize();
}

void *guarded_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset)
{
    char *bytes = real_mmap(at, size, protection, flags, fd, offset);
    if (bytes != MAP_FAILED && fd >= 0) ASAN_POISON_MEMORY_REGION(bytes + size, rest_of_page(size));
    return bytes;
}

int guarded_munmap(void *at, size_t size)
{
    ASAN_UNPOISON_MEMORY_REGION((char *)at + size, rest_of_page(size));
    return real_munmap(at, size);
}
