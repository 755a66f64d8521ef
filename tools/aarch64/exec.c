/* Under qemu-user, a program cannot execute itself unless the kernel has been told about qemu. So
 * the emulated build is linked with --wrap=execvp, and starts its workers through qemu. */
#include <limits.h>
#include <string.h>
#include <unistd.h>

int __real_execvp(const char *path, char *const *argv);
int __wrap_execvp(const char *path, char *const *argv);

int __wrap_execvp(const char *path, char *const *argv)
{
    if (strcmp(path, "/proc/self/exe") != 0) return __real_execvp(path, argv);
    char program[PATH_MAX] = { 0 };
    if (argv[2] || readlink(path, program, sizeof program - 1) < 0) return -1;
    return execlp("qemu-aarch64", "qemu-aarch64", "-0", argv[0], program, argv[1], (char *)NULL);
}
