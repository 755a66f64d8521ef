/* sandbox.h: each test runs in an empty folder of its own, and uses detcheck as a user would. The
 * suite is started from the project's root. What these calls return lives until the test ends. */
#ifndef DC_SANDBOX_H
#define DC_SANDBOX_H

#include "base/json.h"
#include "tests/suites.h"

#include <sys/types.h>

void open_sandboxes(void);
void close_sandboxes(void);
void enter_sandbox(void);
void leave_sandbox(void);

char *kept(char *string); /* frees it when the test ends */
json_t *kept_json(json_t *json);
#define FORMAT(...) kept(dc_format(__VA_ARGS__))

const char *in_project(const char *path);
const char *in_build(const char *path);

void write_file(const char *path, const char *text);
void write_json_text(const char *path, const char *json); /* single quotes stand for double ones */
const char *read_file(const char *path);
json_t *read_json(const char *path);

typedef struct {
    int status; /* 128 + the signal, if one ended it */
    const char *out, *err;
    json_t *result; /* out/result.json, or NULL */
} command;

/* `arguments` go through the shell. */
pid_t start_detcheck(const char *arguments);
command finish_detcheck(pid_t pid);
command detcheck(const char *arguments);
void spare_coverage(void); /* from processes that may be cut off as they write its counters */
pid_t start_detcheck_after(const char *setup, const char *arguments);
command detcheck_after(const char *setup, const char *arguments); /* such as a ulimit */

/* These write s.yaml and run it with --out out: up to a finding's class, and all the way. */
command run_scenario(const char *yaml, const char *arguments);
command diagnose_scenario(const char *yaml, const char *arguments);

#define EXITS(c, wanted)                                                                     \
    do {                                                                                     \
        const command c_ = (c);                                                              \
        ck_assert_msg(c_.status == (wanted), "exit status %d:\n%.2000s\n%.1000s", c_.status, \
                      c_.out, c_.err);                                                       \
    } while (0)

/* The field at a dotted path. The test fails if it is absent, null or of another type, where
 * dc_json_string() and its like would give "", 0 or false. */
json_t *field_at(const json_t *value, const char *path); /* of any type but null */
const char *string_at(const json_t *value, const char *path);
long long int_at(const json_t *value, const char *path);
double number_at(const json_t *value, const char *path);
bool bool_at(const json_t *value, const char *path);
int count(const json_t *value, const char *list);
json_t *item(const json_t *value, const char *list, int i);

/* The test fails if the field is absent. */
bool is_null_at(const json_t *value, const char *path);
const char *string_or_null_at(const json_t *value, const char *path); /* "null" for null */

/* For a field that is optional. The test fails if the object that would hold it is absent. */
bool has_field(const json_t *value, const char *path);

/* The start of most scenarios. */
#define TINY "model: builtin:tiny-llama\n"
#define AGAIN "vary: {restarts: 2}\n"
#define SHORT TINY "prompts: [Hello there]\ngenerate: {max_tokens: 4}\n"

/* Saves a builtin as a checkpoint folder, in one file or in `n_files` with an index. */
void save_builtin(const char *name, const char *folder, int n_files);
void edit_json(const char *path, const char *key, const char *value); /* NULL deletes the key */

#endif
