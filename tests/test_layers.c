/* The lint that holds the order of the folders, on trees of one file. */
#include "tests/sandbox.h"

static const struct {
    const char *file, *header, *complaint;
} includes[] = {
    { "engine/exec/a.c", "engine/exec/b.h", "" },
    { "engine/debug/faults/a.c", "engine/load/tokenizer/b.h", "" },
    { "engine/a.c", "engine/debug/b.h", "" },
    { "audit/a.h", "engine/model/b.h",
      "audit/a.h:2: audit/ may not include from engine/model/, which comes later\n" },
    { "engine/exec/a.c", "engine/b.h",
      "engine/exec/a.c:2: engine/exec/ may not include from engine/, which comes later\n" },
    { "kernels/cuda/a.cu", "graph/b.h",
      "kernels/cuda/a.cu:2: kernels/ may not include from graph/, which comes later\n" },
    { "base/a.c", "tests/b.h", "base/a.c:2: tests/b.h is in no layer\n" },
    { "base/a.c", "base/../graph/b.h", "base/a.c:2: base/../graph/b.h is in no layer\n" },
};

START_TEST(a_file_includes_only_from_earlier_layers)
{
    ck_assert_int_eq(system(FORMAT("mkdir -p $(dirname %s)", includes[_i].file)), 0);
    write_file(includes[_i].file,
               FORMAT("#include <stdio.h>\n#include \"%s\"\n", includes[_i].header));
    int status = system(FORMAT("'%s' 2>said", in_project("tools/check-layers.sh")));
    ck_assert_str_eq(read_file("said"), includes[_i].complaint);
    ck_assert_int_eq(status != 0, *includes[_i].complaint != '\0');
}
END_TEST

void layers_suite(TCase *tests)
{
    ADD_TABLE(a_file_includes_only_from_earlier_layers, includes);
}
