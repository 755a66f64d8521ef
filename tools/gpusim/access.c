/* Loads, stores, copies and atomics, each checked for bounds and alignment. In shared memory, a
 * read of a word that the block never wrote is a fault, and so are two threads' accesses to one
 * word, one of them a write, with no barrier between: whatever order the warps happened to run in.
 * An asynchronous copy writes all the time from its start until its thread waits for it. */
#include "tools/gpusim/memory.h"
#include "tools/gpusim/warp.h"

#define EACH_ENABLED(lane, w)                                                            \
    for (uint32_t left = (w)->enabled, lane; left && (lane = __builtin_ctz(left), true); \
         left &= left - 1)

static void check_alignment(const warp *w, const instruction *in, uint32_t lane, uint64_t address,
                            size_t size)
{
    if (address & (size - 1))
        warp_fault(w, in, (int)lane, CUDA_ERROR_MISALIGNED_ADDRESS,
                   "0x%llx is misaligned for %zu bytes", (unsigned long long)address, size);
}

/* Finds the bytes of every enabled lane. Most lanes lie in the allocation of the one before. */
static void locate(unsigned char **bytes, const warp *w, const instruction *in, size_t size)
{
    const launch *l = w->block->launch;
    const lanes *base = source(w, in, 0);
    allocation a = { (unsigned char *)l->params, in->space == PARAM ? l->kernel->param_size : 0 };
    uint64_t start = 0;
    EACH_ENABLED (lane, w) {
        uint64_t address = wide(base, (int)lane) + in->offset;
        check_alignment(w, in, lane, address, size);
        if (address - start >= a.size || address - start + size > a.size) {
            const allocation *found =
                in->space == GLOBAL ? memory_find(l->device, address, size) : NULL;
            if (!found)
                warp_fault(w, in, (int)lane, CUDA_ERROR_ILLEGAL_ADDRESS, "0x%llx is %s",
                           (unsigned long long)address,
                           in->space == GLOBAL ? memory_explain(l->device, address)
                                               : "outside the parameters");
            a = *found;
            start = address - memory_offset(address);
        }
        bytes[lane] = a.bytes + (address - start);
        if (a.n_touched) *a.n_touched += size;
    }
}

static inline shared_word *locate_shared(const warp *w, const instruction *in, uint32_t lane,
                                         size_t size)
{
    uint32_t address = source(w, in, 0)->low[lane] + (uint32_t)in->offset;
    shared_variable variable = shared_variable_of(w->block->launch, (address >> SHARED_SHIFT) - 1);
    uint32_t offset = address & ((1U << SHARED_SHIFT) - 1);
    check_alignment(w, in, lane, address, size);
    if (offset + size > variable.size)
        warp_fault(w, in, (int)lane, CUDA_ERROR_ILLEGAL_ADDRESS,
                   "the shared address is out of bounds");
    return &w->block->shared[variable.first_word + offset / 4];
}

static bool is_unordered(const access *earlier, const warp *w, uint32_t lane)
{
    if (earlier->epoch != w->block->epoch) return false;
    return earlier->warp != w->index ||
           (earlier->warp_epoch == w->epoch && earlier->lane != (int)lane);
}

static void check_no_copy(const shared_word *word, const warp *w, const instruction *in,
                          uint32_t lane)
{
    if (word->copy_epoch >= w->block->first_epoch)
        warp_fault(w, in, (int)lane, CUDA_ERROR_LAUNCH_FAILED,
                   "a race: thread %d has not waited for its copy to this shared word",
                   word->write.warp * WARP + word->write.lane);
}

static uint32_t read_shared(shared_word *word, const warp *w, const instruction *in, uint32_t lane)
{
    check_no_copy(word, w, in, lane);
    if (word->write.epoch < w->block->first_epoch)
        warp_fault(w, in, (int)lane, CUDA_ERROR_LAUNCH_FAILED,
                   "it reads uninitialised shared memory");
    if (is_unordered(&word->write, w, lane))
        warp_fault(w, in, (int)lane, CUDA_ERROR_LAUNCH_FAILED,
                   "a race: no barrier since thread %d wrote this shared word",
                   word->write.warp * WARP + word->write.lane);
    access now = { w->block->epoch, w->epoch, (int16_t)w->index, (int16_t)lane };
    if (is_unordered(&word->read, w, lane)) {
        now.lane = -1;
        if (word->read.warp != w->index) now.warp = -1;
    }
    word->read = now;
    return word->value;
}

static void write_shared(shared_word *word, uint32_t value, const warp *w, const instruction *in,
                         uint32_t lane)
{
    check_no_copy(word, w, in, lane);
    bool after_write = is_unordered(&word->write, w, lane);
    if (after_write || is_unordered(&word->read, w, lane))
        warp_fault(w, in, (int)lane, CUDA_ERROR_LAUNCH_FAILED,
                   "a race: no barrier since another thread %s this shared word",
                   after_write ? "wrote" : "read");
    word->value = value;
    word->write = (access){ w->block->epoch, w->epoch, (int16_t)w->index, (int16_t)lane };
}

static uint64_t read_bytes(const unsigned char *at, size_t size)
{
    uint64_t x = 0;
    switch (size) { /* a constant size is one move */
    case 4: memcpy(&x, at, 4); break;
    case 8: memcpy(&x, at, 8); break;
    case 2: memcpy(&x, at, 2); break;
    default: x = *at;
    }
    return x;
}

static void set_lane(lanes *row, uint32_t lane, uint64_t x)
{
    row->low[lane] = (uint32_t)x;
    row->high[lane] = (uint32_t)(x >> 32);
}

/* All lanes read one parameter, as most loads of parameters do. */
static void load_uniform(warp *w, const instruction *in, size_t size)
{
    warp first = { w->block, w->index, w->registers, .enabled = 1 };
    unsigned char *bytes[1];
    locate(bytes, &first, in, size * in->n_to);
    for (int i = 0; i < in->n_to; i++) {
        uint64_t x = extend(read_bytes(bytes[0] + i * size, size), in->type);
        lanes values;
        EACH_LANE (lane)
            set_lane(&values, lane, x);
        commit(w, w->registers[in->to[i].row].low, values.low);
        commit(w, w->registers[in->to[i].row].high, values.high);
    }
}

static bool is_one_address(const warp *w, const lanes *addresses)
{
    uint32_t difference = 0;
    EACH_LANE (lane)
        difference |= addresses->low[lane] ^ addresses->low[0];
    return w->enabled == UINT32_MAX && !difference;
}

/* Two lanes show every race that all 32 would. */
static void load_one_shared(warp *w, const instruction *in, size_t size)
{
    shared_word *word = locate_shared(w, in, 0, size * in->n_to);
    for (int i = 0; i < in->n_to; i++) {
        lanes *to = &w->registers[in->to[i].row];
        read_shared(word + i, w, in, 0);
        uint64_t value = extend(read_shared(word + i, w, in, 1), in->type);
        EACH_LANE (lane)
            set_lane(to, lane, value);
    }
}

static void load_shared(warp *w, const instruction *in, size_t size)
{
    EACH_ENABLED (lane, w) {
        shared_word *word = locate_shared(w, in, lane, size * in->n_to);
        for (int i = 0; i < in->n_to; i++)
            set_lane(&w->registers[in->to[i].row], lane,
                     extend(read_shared(word + i, w, in, lane), in->type));
    }
}

/* Inlined with a constant size, so that the loop has no branch. */
static inline void load_global(warp *w, const instruction *in, size_t size)
{
    unsigned char *bytes[WARP];
    ptx_type type = { .kind = in->type.kind, .bits = 8 * size };
    locate(bytes, w, in, size * in->n_to);
    for (int i = 0; i < in->n_to; i++) {
        lanes *to = &w->registers[in->to[i].row];
        EACH_ENABLED (lane, w)
            set_lane(to, lane, extend(read_bytes(bytes[lane] + i * size, size), type));
    }
}

void run_load(warp *w, const instruction *in)
{
    size_t size = in->type.bits / 8;
    if (in->space == SHARED)
        (is_one_address(w, source(w, in, 0)) ? load_one_shared : load_shared)(w, in, size);
    else if (in->from[0].constant || (in->space == PARAM && is_one_address(w, source(w, in, 0))))
        load_uniform(w, in, size);
    else if (size == 4)
        load_global(w, in, 4);
    else
        load_global(w, in, size);
}

/* It has no effect, but an address that leads nowhere is a mistake. */
void run_prefetch(warp *w, const instruction *in)
{
    unsigned char *bytes[WARP];
    locate(bytes, w, in, 1);
}

void run_store(warp *w, const instruction *in)
{
    size_t size = in->type.bits / 8, n = in->n_from - 1;
    unsigned char *bytes[WARP];
    if (in->space == GLOBAL) locate(bytes, w, in, size * n);
    EACH_ENABLED (lane, w) {
        shared_word *word = in->space == GLOBAL ? NULL : locate_shared(w, in, lane, size * n);
        for (size_t i = 0; i < n; i++) {
            uint64_t x = wide(source(w, in, 1 + (int)i), (int)lane);
            if (in->space == GLOBAL)
                memcpy(bytes[lane] + i * size, &x, size);
            else
                write_shared(word + i, (uint32_t)x, w, in, lane);
        }
    }
}

enum { CHUNK_WORDS = 4, CHUNK_SIZE = 16 };

/* cp.async [to], [from], size, and the size of the source or whether to ignore it. Without a
 * source, it writes zeros. */
void run_copy_async(warp *w, const instruction *in)
{
    warp reading = { w->block, w->index, w->registers };
    uint32_t size = source(w, in, 2)->low[0];
    EACH_ENABLED (lane, w) {
        uint32_t n_read = in->n_from > 3 ? source(w, in, 3)->low[lane] : size;
        if (in->from[3].is_predicate) n_read = HAS(source(w, in, 3)->low[0], lane) ? 0 : size;
        if (n_read && n_read != size)
            warp_fault(w, in, (int)lane, CUDA_ERROR_NOT_SUPPORTED,
                       "only whole copies, or zeros, are simulated");
        reading.enabled |= (uint32_t)(n_read > 0) << lane;
    }
    unsigned char *bytes[WARP] = { 0 };
    instruction load = { .from = { in->from[1] }, .spelling = in->spelling, .line = in->line };
    locate(bytes, &reading, &load, size);
    EACH_ENABLED (lane, w) {
        shared_word *to = locate_shared(w, in, lane, size);
        for (size_t i = 0; i < size / 4; i++) {
            write_shared(to + i, bytes[lane] ? read_bytes(bytes[lane] + 4 * i, 4) : 0, w, in, lane);
            to[i].copy_epoch = w->block->epoch;
        }
        DC_PUSH(w->copies, (async_copy){ to, lane, w->n_groups[lane], .n_words = size / 4 });
    }
}

void run_commit_copies(warp *w, const instruction *in)
{
    EACH_LANE (lane)
        w->n_groups[lane] += HAS(w->enabled, lane);
}

/* Other threads need a barrier after this, as after any write. */
void run_await_copies(warp *w, const instruction *in)
{
    uint32_t n_spared = source(w, in, 0)->low[0];
    int n_left = 0;
    for (int i = 0; i < w->copies.n; i++) {
        async_copy copy = w->copies.at[i];
        if (!HAS(w->enabled, copy.lane) || w->n_groups[copy.lane] - copy.group <= n_spared) {
            w->copies.at[n_left++] = copy;
            continue;
        }
        for (shared_word *word = copy.to; word < copy.to + copy.n_words; word++) {
            word->copy_epoch = 0;
            write_shared(word, word->value, w, in, copy.lane);
        }
    }
    w->copies.n = n_left;
}

/* The 8 by 8 halves whose rows the lanes from `first` on point to. A bank conflict is a fault,
 * since nothing else would tell of it without a GPU. */
static void read_matrix(uint16_t (*out)[8], const warp *w, const instruction *in, uint32_t first)
{
    uint32_t banks = 0;
    for (uint32_t lane = first; lane < first + 8; lane++) {
        shared_word *row = locate_shared(w, in, lane, CHUNK_SIZE);
        uint32_t words[CHUNK_WORDS], bank = 1U << (row - w->block->shared) / CHUNK_WORDS % 8;
        if (banks & bank)
            warp_fault(w, in, (int)lane, CUDA_ERROR_NOT_SUPPORTED,
                       "a bank conflict, which is correct but slow");
        banks |= bank;
        for (int i = 0; i < CHUNK_WORDS; i++)
            words[i] = read_shared(row + i, w, in, lane);
        memcpy(out[lane - first], words, sizeof words);
    }
}

/* ldmatrix: of each matrix, or of its transpose, four lanes in turn get a row. */
void run_load_matrices(warp *w, const instruction *in)
{
    if (!warp_align(w, in)) return;
    bool transposes = strstr(in->spelling, ".trans");
    uint16_t matrices[4][8][8];
    for (int i = 0; i < in->n_to; i++)
        read_matrix(matrices[i], w, in, 8 * i);
    for (int i = 0; i < in->n_to; i++) {
        uint16_t(*m)[8] = matrices[i];
        EACH_LANE (lane) {
            int row = lane / 4, column = lane % 4 * 2;
            uint32_t low = transposes ? m[column][row] : m[row][column],
                     high = transposes ? m[column + 1][row] : m[row][column + 1];
            w->registers[in->to[i].row].low[lane] = high << 16 | low;
        }
    }
}

static float flushed(uint64_t bits)
{
    uint32_t word = bits & 0x7f800000 ? (uint32_t)bits : (uint32_t)bits & 0x80000000;
    float x;
    memcpy(&x, &word, sizeof x);
    return x;
}

/* Lanes take their turns from a random one on. The float kind flushes subnormals. */
void run_atomic_add(warp *w, const instruction *in)
{
    size_t size = in->type.bits / 8;
    unsigned char *bytes[WARP] = { 0 };
    locate(bytes, w, in, size);
    for (uint32_t turn = 0, lane = block_random(w->block, WARP); turn < WARP;
         turn++, lane = (lane + 1) % WARP) {
        if (!bytes[lane]) continue;
        uint64_t old = read_bytes(bytes[lane], size), term = wide(source(w, in, 1), (int)lane),
                 sum = old + term;
        if (in->type.kind == 'f') {
            memcpy(&sum, &(float){ flushed(old) + flushed(term) }, sizeof(float));
            memcpy(&sum, &(float){ flushed(sum) }, sizeof(float));
        }
        memcpy(bytes[lane], &sum, size);
        set_lane(&w->registers[in->to[0].row], lane, old);
    }
}
