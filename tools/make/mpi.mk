# Open MPI, of which only the header is needed to build. Without it (or with MPI=) there is no
# `collectives: mpi`.

MPI ?= $(shell pkg-config --cflags-only-I ompi-c 2>/dev/null)
ifeq ($(strip $(MPI)),)
WITHOUT += kernels/mpi/world.c
BUILD_NOTE += Built without Open MPI: there is no mpi.h.
else
MPI_FLAGS := -DDC_HAVE_MPI $(patsubst -I%,-isystem %,$(MPI))
endif
