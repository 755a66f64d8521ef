/* Reads the PTX that nvcc writes for kernels with one parameter and no calls. */
#include "base/text.h"
#include "tools/gpusim/ptx.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_WORD = 256, MAX_THREADS = 1024, MAX_REGISTERS = 1 << 20 };

static const char ENTRY[] = ".visible .entry ";

/* A label, a shared variable or the parameter; or `count` registers whose names start alike. */
typedef struct {
    char name[MAX_WORD];
    int value, count;
} symbol;

typedef DC_LIST(symbol) symbols;

typedef struct {
    kernel *k;
    const char *at;
    int line;
    char token[MAX_WORD]; /* a word or one mark; "" at the end */
    symbols registers, predicates, addresses, labels, branches;
    dc_error *err;
} parser;

static bool is_word_character(char c)
{
    return isalnum((unsigned char)c) || (c && strchr("_$%.", c));
}

static void next(parser *p)
{
    while (isspace((unsigned char)*p->at) || dc_starts_with(p->at, "//")) {
        p->line += *p->at == '\n';
        p->at += *p->at == '/' ? strcspn(p->at, "\n") : 1;
    }
    size_t n = *p->at != '\0';
    while (is_word_character(*p->at) && is_word_character(p->at[n]) && n < MAX_WORD - 1)
        n++;
    memcpy(p->token, p->at, n);
    p->token[n] = '\0';
    p->at += n;
}

static bool accept(parser *p, const char *token)
{
    if (strcmp(p->token, token) != 0) return false;
    next(p);
    return true;
}

static dc_status expect(parser *p, const char *token)
{
    return accept(p, token) ? DC_OK : dc_fail(p->err, "expected '%s' before '%s'", token, p->token);
}

static void define(symbols *list, const char *name, int value, int count)
{
    symbol s = { .value = value, .count = count };
    snprintf(s.name, sizeof s.name, "%s", name);
    DC_PUSH(*list, s);
}

/* -1 if the name is not defined. The latest definition wins, as in an inner scope. */
static int look_up(const symbols *list, const char *name)
{
    size_t stem = strlen(name);
    while (stem > 0 && isdigit((unsigned char)name[stem - 1]))
        stem--;
    for (int i = list->n - 1; i >= 0; i--) {
        const symbol *s = &list->at[i];
        if (!s->count && strcmp(s->name, name) == 0) return s->value;
        if (!s->count || strncmp(s->name, name, stem) != 0 || s->name[stem] || !name[stem])
            continue;
        long index = strtol(name + stem, NULL, 10);
        if (index < s->count) return s->value + (int)index;
    }
    return -1;
}

static dc_status read_number(uint64_t *out, parser *p)
{
    bool negative = accept(p, "-"),
         is_float = dc_starts_with(p->token, "0f") || dc_starts_with(p->token, "0F");
    char *end;
    *out = is_float ? strtoull(p->token + 2, &end, 16) : strtoull(p->token, &end, 0);
    if (end == p->token || (*end && strcmp(end, "U") != 0))
        return dc_fail(p->err, "'%s' is not defined", p->token);
    if (negative) *out = 0 - *out;
    next(p);
    return DC_OK;
}

static dc_status read_count(int *out, parser *p, int most)
{
    uint64_t count;
    DC_TRY(read_number(&count, p));
    if (count < 1 || count > (uint64_t)most)
        return dc_fail(p->err, "a count of %" PRIu64 " is not from 1 to %d", count, most);
    *out = (int)count;
    return DC_OK;
}

static const lanes *constant(kernel *k, uint64_t value)
{
    for (int i = k->constants.n - 1; i >= 0; i--)
        if (k->constants.at[i]->low[0] == (uint32_t)value &&
            k->constants.at[i]->high[0] == value >> 32)
            return k->constants.at[i];
    lanes *row = aligned_alloc(_Alignof(lanes), sizeof *row);
    for (int lane = 0; lane < WARP; lane++) {
        row->low[lane] = (uint32_t)value;
        row->high[lane] = (uint32_t)(value >> 32);
    }
    DC_PUSH(k->constants, row);
    return row;
}

static dc_status read_operand(operand *out, parser *p, const instruction *in)
{
    *out = (operand){ look_up(&p->registers, p->token),
                      .is_predicate = look_up(&p->predicates, p->token) >= 0 };
    int address = out->row < 0 ? look_up(&p->addresses, p->token) : -1;
    uint64_t value = (uint64_t)address;
    if (out->row >= 0 || address >= 0)
        next(p);
    else
        DC_TRY(read_number(&value, p));
    if (out->row < 0)
        *out = (operand){ 0, constant(p->k, in->type.kind == 'p' && value ? UINT32_MAX : value) };
    return DC_OK;
}

/* One operand, a {vector}, a d|p pair or an [address + offset]. */
static dc_status read_operands(operand *list, int *n, int limit, parser *p, instruction *in)
{
    bool is_address = accept(p, "["), is_vector = !is_address && accept(p, "{");
    do {
        if (*n == limit) return dc_fail(p->err, "too many operands");
        DC_TRY(read_operand(&list[(*n)++], p, in));
    } while (accept(p, is_vector ? "," : "|"));
    uint64_t offset = 0;
    if (is_address && accept(p, "+")) DC_TRY(read_number(&offset, p));
    if (offset && *n > 1) return dc_fail(p->err, "only the first address can have an offset");
    if (offset) in->offset = (int64_t)offset;
    return is_address ? expect(p, "]") : is_vector ? expect(p, "}") : DC_OK;
}

static dc_status read_instruction(parser *p)
{
    instruction in = { .guard = -1, .line = p->line };
    if (accept(p, "@")) {
        in.guard_negated = accept(p, "!");
        in.guard = look_up(&p->registers, p->token);
        if (in.guard < 0) return dc_fail(p->err, "'%s' is not defined", p->token);
        next(p);
    }
    if (!ptx_decode(&in, p->token))
        return dc_fail(p->err, "the opcode '%s' is not in the simulator's table", p->token);
    next(p);
    if (dc_starts_with(in.spelling, "bra")) {
        define(&p->branches, p->token, p->k->code.n, 0);
        next(p);
    } else if (strcmp(p->token, ";") != 0) {
        bool has_result = p->token[0] != '[' && !dc_starts_with(in.spelling, "bar.") &&
                          !dc_starts_with(in.spelling, "cp.");
        if (has_result) DC_TRY(read_operands(in.to, &in.n_to, DC_COUNT(in.to), p, &in));
        for (bool first = !has_result; first || accept(p, ","); first = false)
            DC_TRY(read_operands(in.from, &in.n_from, MAX_OPERANDS, p, &in));
    }
    for (int i = in.n_from; i < MAX_OPERANDS; i++)
        in.from[i].constant = constant(p->k, 0);
    p->k->has_float_atomics |= dc_starts_with(in.spelling, "atom.") && in.type.kind == 'f';
    DC_PUSH(p->k->code, in);
    return expect(p, ";");
}

static dc_status read_registers(parser *p)
{
    bool are_predicates = dc_streq(p->token, ".pred"); /* instructions state other types again */
    next(p);
    do {
        symbol s = { .value = p->k->n_registers };
        memcpy(s.name, p->token, MAX_WORD);
        next(p);
        if (accept(p, "<")) {
            DC_TRY(read_count(&s.count, p, DC_MAX(MAX_REGISTERS - s.value, 0)));
            DC_TRY(expect(p, ">"));
        }
        define(&p->registers, s.name, s.value, s.count);
        if (are_predicates) define(&p->predicates, s.name, s.value, s.count);
        p->k->n_registers += DC_MAX(s.count, 1);
    } while (accept(p, ","));
    return expect(p, ";");
}

/* [.align N] .TYPE name [[count]] */
static dc_status read_variable(uint64_t *size, parser *p, int address)
{
    uint64_t alignment;
    int count = 1;
    if (accept(p, ".align")) DC_TRY(read_number(&alignment, p));
    *size = strlen(p->token) > 2 ? strtoul(p->token + 2, NULL, 10) / 8 : 0;
    if (*size < 1 || *size > 8) return dc_fail(p->err, "'%s' is not a type", p->token);
    next(p);
    define(&p->addresses, p->token, address, 0);
    next(p);
    if (accept(p, "[")) {
        DC_TRY(read_count(&count, p, (1 << SHARED_SHIFT) / (int)*size));
        DC_TRY(expect(p, "]"));
    }
    *size *= count;
    return DC_OK;
}

static dc_status read_shared(parser *p)
{
    uint64_t size;
    if (p->k->shared.n == DYNAMIC_VARIABLE) return dc_fail(p->err, "too many shared variables");
    DC_TRY(read_variable(&size, p, (p->k->shared.n + 1) << SHARED_SHIFT));
    DC_PUSH(p->k->shared, (shared_variable){ p->k->n_shared_words, (uint32_t)size });
    p->k->n_shared_words += (int)DC_CEIL_DIV(size, 4);
    return expect(p, ";");
}

/* After .extern .shared: [.align N] .b8 name[]; */
static dc_status read_dynamic_shared(parser *p)
{
    uint64_t alignment;
    if (accept(p, ".align")) DC_TRY(read_number(&alignment, p));
    DC_TRY(expect(p, ".b8"));
    define(&p->addresses, p->token, (DYNAMIC_VARIABLE + 1) << SHARED_SHIFT, 0);
    return DC_OK;
}

static bool declares_shared(const char *line)
{
    return dc_starts_with(line, ".shared ") || dc_starts_with(line, ".extern .shared ");
}

/* Each kernel gets all that the module declares before its first one. */
static dc_status read_module_variables(parser *p)
{
    for (const char *line = p->k->module; !dc_starts_with(line, ENTRY);
         line = strchr(line, '\n') + 1) {
        if (!declares_shared(line)) continue;
        p->at = line;
        next(p);
        bool is_dynamic = accept(p, ".extern");
        next(p);
        DC_TRY(is_dynamic ? read_dynamic_shared(p) : read_shared(p));
    }
    p->at = p->k->text;
    p->line = p->k->first_line;
    return DC_OK;
}

static dc_status read_statement(parser *p)
{
    if (accept(p, ".reg")) return read_registers(p);
    if (accept(p, ".shared")) return read_shared(p);
    if (accept(p, ".pragma")) {
        p->at += strcspn(p->at, ";");
        next(p);
        return expect(p, ";");
    }
    if (dc_streq(p->token, ".local"))
        return dc_fail(p->err, "it uses local memory, which is slow and is not simulated");
    if (*p->at != ':') return read_instruction(p);
    define(&p->labels, p->token, p->k->code.n, 0);
    next(p);
    return expect(p, ":");
}

static dc_status read_header(parser *p)
{
    uint64_t size = 0;
    next(p);
    next(p); /* the name */
    DC_TRY(expect(p, "("));
    DC_TRY(expect(p, ".param"));
    DC_TRY(read_variable(&size, p, 0));
    DC_TRY(expect(p, ")"));
    p->k->param_size = size;
    p->k->max_threads = MAX_THREADS;
    if (accept(p, ".maxntid")) {
        p->k->max_threads = 1;
        do {
            int extent;
            DC_TRY(read_count(&extent, p, MAX_THREADS / p->k->max_threads));
            p->k->max_threads *= extent;
        } while (accept(p, ","));
    }
    if (accept(p, ".minnctapersm")) DC_TRY(read_number(&size, p));
    return expect(p, "{");
}

static dc_status read_kernel(parser *p)
{
    static const char *const special[] = { "%tid.x",   "%tid.y",    "%tid.z",    "%ntid.x",
                                           "%ntid.y",  "%ntid.z",   "%ctaid.x",  "%ctaid.y",
                                           "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z",
                                           "_" };
    for (int i = 0; i < N_SPECIAL_REGISTERS; i++)
        define(&p->registers, special[i], i, 0);
    p->k->n_registers = N_SPECIAL_REGISTERS;
    DC_TRY(read_module_variables(p));
    DC_TRY(read_header(p));
    for (int depth = 1; depth > 0;) {
        if (accept(p, "{"))
            depth++;
        else if (accept(p, "}"))
            depth--;
        else
            DC_TRY(read_statement(p));
    }
    instruction end = { .guard = -1, .line = p->line };
    ptx_decode(&end, "ret");
    DC_PUSH(p->k->code, end);
    for (int i = 0; i < p->branches.n; i++) {
        int target = look_up(&p->labels, p->branches.at[i].name);
        if (target < 0)
            return dc_fail(p->err, "the label '%s' is not defined", p->branches.at[i].name);
        p->k->code.at[p->branches.at[i].value].target = target;
    }
    return DC_OK;
}

dc_status ptx_parse(kernel *k, dc_error *err)
{
    if (k->code.n) return DC_OK;
    parser p = { k, k->text, k->first_line, .err = err };
    dc_status st = read_kernel(&p);
    if (st != DC_OK) {
        dc_error_set(err, "%s, PTX line %d: %s", k->name, p.line, err->message);
        k->code.n = 0;
    }
    free(p.registers.at);
    free(p.predicates.at);
    free(p.addresses.at);
    free(p.labels.at);
    free(p.branches.at);
    return st;
}

dc_status ptx_find_kernels(kernels *out, const char *text, dc_error *err)
{
    static const char *const harmless[] = { ".version", ".target", ".address_size 64" };
    int line = 1, depth = 0;
    bool in_header = false;
    for (const char *at = text; *at; line++) {
        size_t size = strcspn(at, "\n");
        bool is_known = *at != '.' || in_header || depth > 0 || (!out->n && declares_shared(at));
        for (int i = 0; i < DC_COUNT(harmless); i++)
            is_known = is_known || dc_starts_with(at, harmless[i]);
        if (dc_starts_with(at, ENTRY)) {
            const char *name = at + strlen(ENTRY);
            in_header = true;
            DC_PUSH(*out, (kernel){ dc_strndup(name, strcspn(name, "(")), name, line, text });
        } else if (!is_known) {
            return dc_fail(err, "PTX line %d: '%.*s' is not simulated", line, (int)size, at);
        }
        for (size_t i = 0; i < size; i++)
            depth += (at[i] == '{') - (at[i] == '}');
        in_header = in_header && depth == 0;
        at += size + (at[size] != '\0');
    }
    return DC_OK;
}

void ptx_release(kernels *list)
{
    for (int i = 0; i < list->n; i++) {
        kernel *k = &list->at[i];
        while (k->constants.n)
            free(k->constants.at[--k->constants.n]);
        free(k->constants.at);
        free(k->code.at);
        free(k->shared.at);
        free(k->name);
    }
    free(list->at);
}
