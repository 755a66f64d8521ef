#include "tests/hosts.h"

#include "base/file.h"
#include "tests/sandbox.h"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NAMESPACES = CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWNS };

static bool shell(const char *line)
{
    int status = 1;
    pid_t pid = fork();
    if (pid == 0) {
        execl("/bin/sh", "sh", "-ec", line, (char *)NULL);
        _exit(127);
    }
    return pid > 0 && waitpid(pid, &status, 0) == pid && status == 0;
}

const char *why_no_mpi(void)
{
#ifdef DC_HAVE_MPI
    return shell("command -v mpirun >/dev/null") ? NULL : "there is no mpirun";
#else
    return "detcheck was built without Open MPI";
#endif
}

const char *why_no_second_host(void)
{
    if (why_no_mpi()) return why_no_mpi();
    return shell("unshare --net --uts --mount sh -ec 'mount -t tmpfs none /dev/shm; "
                 "ip link add near type veth peer name far' 2>/dev/null")
               ? NULL
               : "network namespaces cannot be made; that takes root, and iproute2";
}

static void configure(const char *transports, const char *network)
{
    setenv("OMPI_MCA_pml", "ob1", 1);
    setenv("OMPI_MCA_btl", transports, 1);
    setenv("OMPI_MCA_btl_tcp_if_include", network, 1);
    setenv("OMPI_MCA_oob_tcp_if_include", network, 1);
    setenv("OMPI_MCA_ras", "slurm", 1);
    unsetenv("SLURM_JOBID"); /* no test may reach the user's own allocation */
    setenv("OMPI_MCA_odls_base_sigkill_timeout", "0", 1);
    setenv("OMPI_MCA_mca_base_env_list", "ASAN_OPTIONS=detect_leaks=0", 1); /* Open MPI leaks */
    setenv("HWLOC_COMPONENTS", "-opencl,-gl", 1);
    setenv("HWLOC_PLUGINS_PATH", "", 1);
    ck_assert_int_eq(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
}

void use_one_host(void)
{
    configure("self,vader", "lo");
    if (shell("unshare --net ip link set lo up 2>/dev/null"))
        ck_assert(unshare(CLONE_NEWNET) == 0 && shell("ip link set lo up"));
}

static bool become_host(const char *name)
{
    return unshare(NAMESPACES) == 0 && sethostname(name, strlen(name)) == 0 &&
           shell("mount --make-rprivate /; mount -t tmpfs none /dev/shm; "
                 "mount -t tmpfs none private; ip link set lo up");
}

void use_two_hosts(void)
{
    configure("self,vader,tcp", "192.0.2.0/24");
    ck_assert(mkdir("private", 0700) == 0 && become_host("near"));
    write_file("hosts", "127.0.0.1 localhost\n192.0.2.1 near\n192.0.2.2 far\n");
    ck_assert(shell("mount --bind hosts /etc/hosts"));
    pid_t far = fork();
    if (far == 0) { /* it only holds the namespaces */
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (become_host("far")) raise(SIGSTOP);
        _exit(1);
    }
    int status = 0;
    ck_assert(waitpid(far, &status, WUNTRACED) == far && WIFSTOPPED(status));
    write_file("agent",
               FORMAT("#!/bin/sh\nshift\nexec nsenter -t %d -n -u -m -w sh -c \"$*\"\n", far));
    ck_assert(shell(FORMAT("chmod +x agent; ip link add wire type veth peer name wire netns %d; "
                           "ip address add 192.0.2.1/24 dev wire; ip link set wire up; ./agent far "
                           "'ip address add 192.0.2.2/24 dev wire; ip link set wire up'",
                           far)));
    setenv("OMPI_MCA_plm", "rsh", 1);
    setenv("OMPI_MCA_plm_rsh_agent", kept(dc_path_absolute("agent")), 1);
}
