# Open MPI, of which only the header is needed to build. Without it (or with MPI=) there is no
# `collectives: mpi`.

MPI ?= $(shell pkg-config --cflags-only-I ompi-c 2>/dev/null)
ifeq ($(strip $(MPI)),)
WITHOUT += kernels/mpi/world.c
BUILD_NOTE += Built without Open MPI: there is no mpi.h.
else
MPI_FLAGS := -DDC_HAVE_MPI $(patsubst -I%,-isystem %,$(MPI))
endif

# Only these files get the flags, so installing MPI after a build recompiles little.
MPI_USERS := kernels/mpi/absent.c kernels/mpi/world.c tests/hosts.c tests/test_mpi.c
$(MPI_USERS:%.c=$(BUILD)/obj/%.o) $(MPI_USERS:%=tidy/%): private OWN_FLAGS = $(MPI_FLAGS)
$(MPI_USERS:%.c=$(BUILD)/obj/%.o): $(BUILD)/mpi-flags
$(BUILD)/mpi-flags: check-packages
	@mkdir -p $(@D)
	@echo '$(MPI_FLAGS)' | cmp -s - $@ || echo '$(MPI_FLAGS)' >$@
