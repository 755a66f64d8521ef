/* The arithmetic instructions, and the table of all opcodes, which is also the allow-list for our
 * kernels. It leaves out on purpose what has other bits on a CPU or may be fused later: .approx,
 * .ftz, float min and max, and float add or mul without .rn. It shares no code with the kernels. */
#include "base/text.h"
#include "tools/gpusim/warp.h"

#include <math.h>

static float as_float(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* A GPU gives every NaN these bits. */
static uint32_t as_result(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return isnan(x) ? 0x7fffffff : bits;
}

/* Each handler computes all lanes, so that it vectorises, and keeps the enabled ones. */
#define OPERANDS(T, read)                                                              \
    __attribute__((unused)) T a = read(A, lane), b = read(B, lane), c = read(C, lane), \
                              d = read(D, lane)
#define SOURCES                                                                      \
    const lanes *A = source(w, in, 0), *B = source(w, in, 1), *C = source(w, in, 2), \
                *D = source(w, in, 3)
#define LOW(row, lane) (row)->low[lane]
#define FLOAT(row, lane) as_float((row)->low[lane])

#define NARROW(name, T, read, expression)                   \
    static void name(warp *w, const instruction *in)        \
    {                                                       \
        SOURCES;                                            \
        uint32_t values[WARP];                              \
        EACH_LANE (lane) {                                  \
            OPERANDS(T, read);                              \
            values[lane] = (uint32_t)(expression);          \
        }                                                   \
        commit(w, w->registers[in->to[0].row].low, values); \
    }
#define U32(name, expression) NARROW(name, uint32_t, LOW, expression)
#define S32(name, expression) NARROW(name, int32_t, (int32_t)LOW, expression)
#define F32(name, expression) NARROW(name, float, FLOAT, as_result(expression))

#define U64(name, expression)                                     \
    static void name(warp *w, const instruction *in)              \
    {                                                             \
        SOURCES;                                                  \
        lanes values;                                             \
        EACH_LANE (lane) {                                        \
            OPERANDS(uint64_t, wide);                             \
            uint64_t value = (uint64_t)(expression);              \
            values.low[lane] = (uint32_t)value;                   \
            values.high[lane] = (uint32_t)(value >> 32);          \
        }                                                         \
        commit(w, w->registers[in->to[0].row].low, values.low);   \
        commit(w, w->registers[in->to[0].row].high, values.high); \
    }

#define PREDICATE(name, expression)                                    \
    static void name(warp *w, const instruction *in)                   \
    {                                                                  \
        __attribute__((unused)) uint32_t a = source(w, in, 0)->low[0], \
                                         b = source(w, in, 1)->low[0]; \
        commit_predicate(w, in->to[0], expression);                    \
    }

#define COMPARISON(name, T, read)                                                            \
    static void name(warp *w, const instruction *in)                                         \
    {                                                                                        \
        SOURCES;                                                                             \
        uint32_t mask = 0, accepted = in->accepted;                                          \
        EACH_LANE (lane) {                                                                   \
            OPERANDS(T, read);                                                               \
            uint32_t relation = a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED; \
            mask |= (uint32_t)((accepted & relation) != 0) << lane;                          \
        }                                                                                    \
        commit_predicate(w, in->to[0], mask);                                                \
    }

enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

/* Doubles hold 32-bit integers and their quotients well enough, and divide in vectors. A division
 * by zero is unspecified; here it is all ones. */
static int64_t quotient(double a, double b)
{
    return (int64_t)(b != 0 ? a / b : -1);
}

static uint32_t field_mask(uint32_t position, uint32_t length)
{
    return position > 31 ? 0 : (uint32_t)((1ULL << DC_MIN(length, 32)) - 1) << position;
}

static uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selectors)
{
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        uint32_t byte = ((uint64_t)b << 32 | a) >> 8 * (selectors & 7) & 0xff;
        result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
}

static float from_half(uint32_t bits)
{
    uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    float unit = as_float((DC_MAX(exponent, 1) + 127 - 25) << 23);
    float size = (float)(exponent ? 1024 + fraction : fraction) * unit;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

/* Counts in units of the last place, and lets the count carry into the exponent. */
static uint32_t to_half(float x)
{
    uint32_t bits = as_result(x), exponent = DC_MAX(bits >> 23 & 255, 127 - 14);
    if (exponent > 127 + 15) return isnan(x) ? 0x7fff : (bits >> 16 & 0x8000) | 0x7c00;
    uint32_t units = (uint32_t)rintf(fabsf(x) * as_float((254 + 10 - exponent) << 23));
    return (bits >> 16 & 0x8000) | (((exponent - (127 - 14)) << 10) + units);
}

/* The nearer of the two neighbours, or the even one. The upper may be infinity. */
static uint32_t to_bfloat(float x)
{
    uint32_t bits = as_result(x), lower = bits >> 16, rest = bits & 0xffff;
    return isnan(x) ? 0x7fff : lower + (rest > 0x8000 || (rest == 0x8000 && lower % 2));
}

/* clang-format off */
U32(move32, a)
U32(add32, a + b)
U32(sub32, a - b)
U32(mul32, a * b)
U32(mad32, a * b + c)
U32(neg32, 0 - a)
U32(and32, a & b)
U32(or32, a | b)
U32(xor32, a ^ b)
U32(not32, ~a)
U32(shl32, b > 31 ? 0 : a << (b & 31))
U32(shr_u32, b > 31 ? 0 : a >> (b & 31))
U32(shr_u16, b > 15 ? 0 : (a & 0xffff) >> (b & 15))
S32(shr_s32, a >> DC_MIN((uint32_t)b, 31))
U32(min_u32, DC_MIN(a, b))
U32(max_u32, DC_MAX(a, b))
S32(min_s32, DC_MIN(a, b))
S32(max_s32, DC_MAX(a, b))
S32(abs_s32, a < 0 ? 0 - (uint32_t)a : (uint32_t)a)
U32(mul_high_u32, (uint64_t)a * b >> 32)
S32(mul_high_s32, (int64_t)a * b >> 32)
U32(div_u32, quotient(a, b))
S32(div_s32, quotient(a, b))
U32(rem_u32, a - quotient(a, b) * b)
S32(rem_s32, a - quotient(a, b) * b)
U32(extract_bits, (a & field_mask(b & 255, c & 255)) >> (b & 31))
U32(insert_bits, (b & ~field_mask(c & 255, d & 255)) | (a << (c & 31) & field_mask(c & 255, d & 255)))
U32(permute, permute_bytes(a, b, c))
U32(select32, HAS(C->low[0], lane) ? a : b)

U64(move64, a)
U64(add64, a + b)
U64(sub64, a - b)
U64(mul64, a * b)
U64(mad64, a * b + c)
U64(neg64, 0 - a)
U64(and64, a & b)
U64(or64, a | b)
U64(xor64, a ^ b)
U64(not64, ~a)
U64(shl64, (uint32_t)b > 63 ? 0 : a << (b & 63))
U64(shr_u64, (uint32_t)b > 63 ? 0 : a >> (b & 63))
U64(shr_s64, (int64_t)a >> DC_MIN((uint32_t)b, 63))
U64(max_u64, DC_MAX(a, b))
U64(div_u64, b ? a / b : UINT64_MAX)
U64(rem_u64, b ? a % b : UINT64_MAX)
U64(mad_wide_u32, (uint64_t)(uint32_t)a * (uint32_t)b + c)
U64(mad_wide_s32, (uint64_t)((int64_t)(int32_t)a * (int32_t)b) + c)
U64(select64, HAS(C->low[0], lane) ? a : b)
U64(convert_integer, extend(extend(a, in->source_type), in->type))
U64(pack_words, b << 32 | (uint32_t)a)

F32(add_f32, a + b)
F32(sub_f32, a - b)
F32(mul_f32, a * b)
F32(div_f32, a / b)
F32(rcp_f32, 1 / a)
F32(sqrt_f32, sqrtf(a))
F32(neg_f32, -a)
F32(abs_f32, fabsf(a))
F32(fma_f32, fmaf(a, b, c))
F32(broken_fma_f32, a * b + c)
S32(s32_to_f32, as_result((float)a))
U32(u32_to_f32, as_result((float)a))
NARROW(f32_to_s32, float, FLOAT, isnan(a) ? 0 : a >= 0x1p31f ? INT32_MAX : (int32_t)DC_MAX(a, -0x1p31f))
U32(f16_to_f32, as_result(from_half(a)))
NARROW(f32_to_f16, float, FLOAT, to_half(a))
NARROW(f32_to_f16x2, float, FLOAT, to_half(a) << 16 | to_half(b))
NARROW(f32_to_bf16x2, float, FLOAT, to_bfloat(a) << 16 | to_bfloat(b))

PREDICATE(move_predicate, a)
PREDICATE(and_predicate, a & b)
PREDICATE(or_predicate, a | b)
PREDICATE(xor_predicate, a ^ b)
PREDICATE(not_predicate, ~a)

COMPARISON(compare_u16, uint16_t, (uint16_t)LOW)
COMPARISON(compare_s16, int16_t, (int16_t)LOW)
COMPARISON(compare_u32, uint32_t, LOW)
COMPARISON(compare_s32, int32_t, (int32_t)LOW)
COMPARISON(compare_u64, uint64_t, wide)
COMPARISON(compare_s64, int64_t, (int64_t)wide)
COMPARISON(compare_f32, float, FLOAT)
/* clang-format on */

U32(pack_halves, b << 16 | (a & 0xffff))

/* mov.b32 and mov.b64 also pack two halves into one register, and unpack them. */
static void move_bits(warp *w, const instruction *in)
{
    bool is_wide = in->type.bits == 64;
    if (in->n_to == 1) {
        (in->n_from == 2 ? (is_wide ? pack_words : pack_halves) : is_wide ? move64 : move32)(w, in);
        return;
    }
    lanes halves = *source(w, in, 0);
    EACH_LANE (lane)
        halves.high[lane] = is_wide ? halves.high[lane] : halves.low[lane] >> 16;
    commit(w, w->registers[in->to[0].row].low, halves.low);
    commit(w, w->registers[in->to[1].row].low, halves.high);
}

#define ORDER "{eq|ne|lt|le|gt|ge}"
#define INTEGER "{u8|u16|u32|u64|s8|s16|s32|s64}"
#define DATA "{|.v2|.v4}.{b16|b32|b64|u8|u16|u32|u64|s8|s16|s32|s64|f32}"
#define WORDS "{|.v2|.v4}.{b32|u32|s32|f32}"

/* Braces list alternatives. */
static const struct {
    const char *pattern;
    handler *run;
} table[] = {
    { "mov.{u16|b16|u32|s32|f32}", move32 },
    { "mov.{u64|s64}", move64 },
    { "mov.{b32|b64}", move_bits },
    { "cvta.to.global.u64", move64 },
    { "add.{s16|s32}", add32 },
    { "sub.{s16|s32}", sub32 },
    { "mul.lo.{s16|s32}", mul32 },
    { "mad.lo.s32", mad32 },
    { "neg.s32", neg32 },
    { "and.{b16|b32}", and32 },
    { "or.{b16|b32}", or32 },
    { "xor.{b16|b32}", xor32 },
    { "not.{b16|b32}", not32 },
    { "shl.{b16|b32}", shl32 },
    { "shr.u16", shr_u16 },
    { "shr.u32", shr_u32 },
    { "shr.s32", shr_s32 },
    { "min.u32", min_u32 },
    { "max.u32", max_u32 },
    { "min.s32", min_s32 },
    { "max.s32", max_s32 },
    { "abs.s32", abs_s32 },
    { "mul.hi.u32", mul_high_u32 },
    { "mul.hi.s32", mul_high_s32 },
    { "div.u32", div_u32 },
    { "div.s32", div_s32 },
    { "rem.u32", rem_u32 },
    { "rem.s32", rem_s32 },
    { "bfe.u32", extract_bits },
    { "bfi.b32", insert_bits },
    { "prmt.b32", permute },
    { "selp.{b16|u16|b32|u32|s32|f32}", select32 },
    { "add.s64", add64 },
    { "sub.s64", sub64 },
    { "mul.lo.s64", mul64 },
    { "mad.lo.s64", mad64 },
    { "neg.s64", neg64 },
    { "and.b64", and64 },
    { "or.b64", or64 },
    { "xor.b64", xor64 },
    { "not.b64", not64 },
    { "shl.b64", shl64 },
    { "shr.u64", shr_u64 },
    { "shr.s64", shr_s64 },
    { "max.u64", max_u64 },
    { "div.u64", div_u64 },
    { "rem.u64", rem_u64 },
    { "{mul|mad}.wide.u32", mad_wide_u32 },
    { "{mul|mad}.wide.s32", mad_wide_s32 },
    { "selp.{b64|u64|s64}", select64 },
    { "cvt." INTEGER "." INTEGER, convert_integer },
    { "add.rn.f32", add_f32 },
    { "sub.rn.f32", sub_f32 },
    { "mul.rn.f32", mul_f32 },
    { "div.rn.f32", div_f32 },
    { "rcp.rn.f32", rcp_f32 },
    { "sqrt.rn.f32", sqrt_f32 },
    { "neg.f32", neg_f32 },
    { "abs.f32", abs_f32 },
    { "fma.rn.f32", fma_f32 },
    { "cvt.rn.f32.s32", s32_to_f32 },
    { "cvt.rn.f32.u32", u32_to_f32 },
    { "cvt.rzi.s32.f32", f32_to_s32 },
    { "cvt.f32.f16", f16_to_f32 },
    { "cvt.rn.f16.f32", f32_to_f16 },
    { "cvt.rn.f16x2.f32", f32_to_f16x2 },
    { "cvt.rn.bf16x2.f32", f32_to_bf16x2 },
    { "mov.pred", move_predicate },
    { "and.pred", and_predicate },
    { "or.pred", or_predicate },
    { "xor.pred", xor_predicate },
    { "not.pred", not_predicate },
    { "setp." ORDER ".{b16|u16}", compare_u16 },
    { "setp." ORDER ".s16", compare_s16 },
    { "setp." ORDER ".{b32|u32}", compare_u32 },
    { "setp." ORDER ".s32", compare_s32 },
    { "setp." ORDER ".{b64|u64}", compare_u64 },
    { "setp." ORDER ".s64", compare_s64 },
    { "setp." ORDER "{|u}.f32", compare_f32 },
    { "ld.{param|global|global.nc|global.cg}" DATA, run_load },
    { "ld.shared" WORDS, run_load },
    { "st.global{|.wb}" DATA, run_store },
    { "st.shared" WORDS, run_store },
    { "prefetch.global.L2", run_prefetch },
    { "atom.global.add.{u32|u64|f32}", run_atomic_add },
    { "cp.async.{ca|cg}.shared.global", run_copy_async },
    { "cp.async.commit_group", run_commit_copies },
    { "cp.async.wait_group", run_await_copies },
    { "ldmatrix.sync.aligned.m8n8.{x1|x2|x4}{|.trans}.shared.b16", run_load_matrices },
    { "mma.sync.aligned.m16n8k16.row.col.f32.{f16.f16|bf16.bf16}.f32", run_mma },
    { "shfl.sync.{up|down|bfly|idx}.b32", run_shuffle },
    { "membar.gl", run_fence },
    { "bar.sync", run_block_barrier },
    { "bar.warp.sync", run_warp_barrier },
    { "bra{|.uni}", run_branch },
    { "ret", run_return },
};

static bool matches(const char *pattern, const char *text)
{
    for (; *pattern != '{'; pattern++, text++)
        if (*pattern != *text || !*pattern) return *pattern == *text;
    const char *rest = strchr(pattern, '}') + 1;
    for (size_t n; ++pattern < rest; pattern += n) {
        n = strcspn(pattern, "|}");
        if (strncmp(pattern, text, n) == 0 && matches(rest, text + n)) return true;
    }
    return false;
}

static void read_modifiers(instruction *in)
{
    static const char *const orders[] = {
        "", "lt", "eq", "le", "gt", "ne", "ge", NULL
    }; /* by their bits */
    for (const char *dot = in->spelling; (dot = strchr(dot + 1, '.'));) {
        char order[] = { dot[1], dot[2], '\0' };
        int bits = (int)strtol(dot + 2, NULL, 10);
        if (dc_name_index(orders, order) > 0)
            in->accepted = dc_name_index(orders, order) | (dot[3] == 'u' ? UNORDERED : 0);
        if (dc_starts_with(dot, ".shared")) in->space = SHARED;
        if (dc_starts_with(dot, ".param")) in->space = PARAM;
        if (dc_starts_with(dot, ".pred")) bits = 1;
        if (bits && dot[1] != 'v')
            *(in->type.bits ? &in->source_type : &in->type) = (ptx_type){ bits, dot[1] };
    }
}

bool ptx_decode(instruction *in, const char *spelling)
{
    static DC_LIST(instruction) known; /* a kernel repeats a few dozen spellings */
    int i = 0;
    while (i < known.n && strcmp(known.at[i].spelling, spelling) != 0)
        i++;
    for (int row = 0; i == known.n && row < DC_COUNT(table); row++) {
        if (!matches(table[row].pattern, spelling)) continue;
        instruction decoded = { table[row].run, .spelling = dc_strdup(spelling) };
        if (decoded.run == fma_f32 && dc_streq(getenv("GPUSIM_FAULT"), "unfused-fma"))
            decoded.run = broken_fma_f32;
        read_modifiers(&decoded);
        DC_PUSH(known, decoded);
    }
    if (i == known.n) return false;
    instruction decoded = known.at[i];
    decoded.guard = in->guard;
    decoded.guard_negated = in->guard_negated;
    decoded.line = in->line;
    *in = decoded;
    return true;
}
