#include "tests/platform.h"

#include "base/file.h"
#include "kernels/cuda/cuda.h"
#include "tests/sandbox.h"

#include <dlfcn.h>
#include <glob.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static const char VISIBLE[] = "CUDA_VISIBLE_DEVICES";
static const char *users_choice;

void hide_gpus(void)
{
    users_choice = getenv(VISIBLE) ? FORMAT("%s", getenv(VISIBLE)) : NULL;
    setenv(VISIBLE, "", 1);
}

void use_hardware(void)
{
    if (users_choice)
        setenv(VISIBLE, users_choice, 1);
    else
        unsetenv(VISIBLE);
}

/* The search path is fixed when a process starts, but a library that is open is found by name. */
void use_simulator(void)
{
    unsetenv(VISIBLE);
    setenv("LD_LIBRARY_PATH", in_build("gpusim"), 1);
    ck_assert_msg(dlopen(in_build("gpusim/libcuda.so.1"), RTLD_NOW | RTLD_GLOBAL), "%s", dlerror());
    glob_t libraries;
    ck_assert_int_eq(glob(in_build("gpusim/lib*"), 0, NULL, &libraries), 0);
    for (size_t i = 0; i < libraries.gl_pathc; i++)
        ck_assert_msg(dlopen(libraries.gl_pathv[i], RTLD_NOW | RTLD_GLOBAL), "%s", dlerror());
    globfree(&libraries);
}

const char *why_no_simulator(void)
{
#ifdef DC_HAVE_CUDA
    return dc_path_exists(in_build("gpusim/libcuda.so.1")) ? NULL : "the simulator is not built";
#else
    return "detcheck was built without nvcc";
#endif
}

/* Asked in a child, because CUDA does not survive the fork that each test starts with; and only
 * once, because a driver takes a second to start. */
const char *why_no_hardware(int *n_gpus)
{
    static struct answer {
        int n_gpus;
        dc_error why;
    } * answer;
    static int status = 1;
    if (!answer) {
        answer =
            mmap(NULL, sizeof *answer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (answer == MAP_FAILED) abort();
        pid_t pid = fork();
        if (pid == 0) _exit(dc_cuda_count(&answer->n_gpus, &answer->why));
        waitpid(pid, &status, 0);
    }
    *n_gpus = status ? 0 : answer->n_gpus;
    return status ? answer->why.message : NULL;
}
