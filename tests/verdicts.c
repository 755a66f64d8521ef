#include "tests/verdicts.h"

const json_t *first_finding(command c)
{
    return item(c.result, "findings", 0);
}

int count_findings(command c, const char *class)
{
    int n = 0;
    for (int i = 0; i < count(c.result, "findings"); i++)
        n += dc_streq(string_at(item(c.result, "findings", i), "class"), class);
    return n;
}

const char *headline(command c)
{
    return FORMAT("%.*s", (int)strcspn(c.out, "\n"), c.out);
}

const char *json_text_at(const json_t *value, const char *path)
{
    return kept(json_dumps(field_at(value, path), JSON_ENCODE_ANY));
}

const char *mock(const char *script)
{
    return FORMAT("python3, -B, '%s', '${in}', '${out}'",
                  in_project(FORMAT("tests/mock/%s", script)));
}

void trace(const char *folder, const char *arguments)
{
    write_file("t.yaml", GREEDY);
    EXITS(detcheck(FORMAT("trace t.yaml --out %s %s", folder, arguments)), 0);
}

command diff(const char *arguments)
{
    return detcheck(FORMAT("diff %s --out out", arguments));
}

void write_taps(const char *file, const char *drift, const char *order, const char *names)
{
    const char *script = in_project("tests/mock/foreign_taps.py");
    ck_assert_int_eq(
        system(FORMAT("python3 -B '%s' %s %s '%s' %s", script, file, drift, order, names)), 0);
}
