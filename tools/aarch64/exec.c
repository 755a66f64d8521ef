/* Under qemu-user, a program cannot execute itself unless the kernel has been told about qemu. So
 * the emulated build is linked with --wrap=execl, and starts its workers through qemu. */
#include <limits.h>
#include <unistd.h>

int __wrap_execl(const char *path, const char *name, const char *argument, const char *end);

int __wrap_execl(const char *path, const char *name, const char *argument, const char *end)
{
    char program[PATH_MAX] = { 0 };
    if (end || readlink(path, program, sizeof program - 1) < 0) return -1;
    return execlp("qemu-aarch64", "qemu-aarch64", "-0", name, program, argument, (char *)NULL);
}
