#include "harness/target/worker/arrivals.h"

#include "base/random.h"

enum {
    MAX_FILLER_PROMPT = 48,
    MAX_FILLER_OUTPUT = 40,
    MAX_FILLER = MAX_FILLER_PROMPT + MAX_FILLER_OUTPUT,
    LEAD_STEPS = 3,         /* that traffic, if staggered or random, runs before the first prompt */
    STEPS_PER_SECOND = 40,  /* of recorded arrivals */
    MAX_SPARE_PAGES = 4096, /* for a prefix cache */
};

typedef struct {
    dc_sequence *sequence; /* or NULL */
    int next_step;
} client;

struct dc_script {
    const dc_job *job;
    const dc_config *config;
    dc_engine *engine;
    int pass, step;
    int *order, n_submitted, next_prompt_step;
    dc_random fillers, traffic;
    dc_sequences in_flight; /* prompts and fillers */
    client *clients;
    int n_sent; /* by clients */
};

static int length_of(const dc_request *r)
{
    return r->ids.n + DC_MAX(r->forced.n, r->generate.max_tokens);
}

static int descending(const void *a, const void *b)
{
    return *(const int *)b - *(const int *)a;
}

void dc_arrivals_size(dc_engine_options *options, const dc_job *job, const dc_config *config)
{
    const dc_engine_settings *settings = &job->settings.engine;
    int concurrency = job->settings.workload.traffic.concurrency, longest_background = 0;
    long n_pages = 0, n_spare = 0;
    dc_ints lengths = { 0 };
    DC_PUSH(lengths, MAX_FILLER);
    for (int i = 1; i < settings->batch; i++)
        DC_PUSH(lengths, MAX_FILLER);
    for (int i = 0; i < job->requests.n + job->earlier.n; i++)
        DC_PUSH(lengths, length_of(i < job->requests.n ? &job->requests.at[i]
                                                       : &job->earlier.at[i - job->requests.n]));
    for (int i = 0; i < job->background.n; i++)
        longest_background = DC_MAX(longest_background, length_of(&job->background.at[i]));
    qsort(lengths.at, lengths.n, sizeof(int), descending);
    for (int i = 0; i < lengths.n; i++)
        *(i < settings->batch ? &n_pages : &n_spare) += DC_CEIL_DIV(lengths.at[i], DC_PAGE);

    int longest =
        DC_MAX(lengths.at[0] + MAX_FILLER, longest_background); /* a prompt's echo has a tail */
    options->n_positions = DC_MIN(longest, config->context);
    n_pages += (long)concurrency * DC_CEIL_DIV(options->n_positions, DC_PAGE);
    if (settings->prefix_cache) n_pages += DC_MIN(n_spare, MAX_SPARE_PAGES);
    options->n_pages = settings->kv_blocks ? settings->kv_blocks : (int)DC_MIN(n_pages, 1 << 24);
    options->settings.batch = settings->batch + concurrency;
    free(lengths.at);
}

int *dc_arrivals_order(const dc_job *job)
{
    const dc_workload *w = &job->settings.workload;
    int n = job->requests.n, *order = dc_alloc(n, sizeof *order);
    /* Sattolo's shuffle, which leaves nobody in place. */
    dc_random shuffle = { dc_random_at(w->schedule, 2) };
    for (int i = 0; i < n; i++) {
        int j = w->order == DC_ORDER_SHUFFLED && i > 0 ? dc_random_int(&shuffle, 0, i - 1) : i;
        order[i] = order[j];
        order[j] = w->order == DC_ORDER_REVERSED ? n - 1 - i : i;
    }
    return order;
}

dc_script *dc_script_new(const dc_job *job, const dc_config *config, dc_engine *engine, int pass)
{
    const dc_workload *w = &job->settings.workload;
    dc_script *s = dc_alloc(1, sizeof *s);
    *s = (dc_script){ job,
                      config,
                      engine,
                      pass,
                      .order = dc_arrivals_order(job),
                      .fillers = { 1 },
                      .traffic = { dc_random_at(w->traffic.seed, 1) },
                      .clients = dc_alloc(w->traffic.concurrency, sizeof(client)) };
    bool has_lead =
        w->traffic.arrivals == DC_STAGGERED || w->traffic.arrivals == DC_RANDOM_ARRIVALS;
    for (int i = 0; has_lead && i < w->traffic.concurrency; i++) {
        s->clients[i].next_step = i % (LEAD_STEPS + 8);
        s->next_prompt_step = LEAD_STEPS;
    }
    return s;
}

static void retire(dc_script *s, dc_sequence *sequence)
{
    if (sequence && !sequence->finish) dc_engine_cancel(s->engine, sequence);
    dc_sequence_free(sequence);
}

void dc_script_free(dc_script *s)
{
    for (int i = 0; i < s->in_flight.n; i++)
        retire(s, s->in_flight.at[i]);
    for (int i = 0; i < s->job->settings.workload.traffic.concurrency; i++)
        retire(s, s->clients[i].sequence);
    free(s->in_flight.at);
    free(s->clients);
    free(s->order);
    free(s);
}

/* Random tokens after `start`, which may be NULL, cut to fit the context and the KV pool. */
static dc_sequence *new_filler(const dc_script *s, dc_random *random, const dc_ints *start)
{
    int n_blocks = s->job->settings.engine.kv_blocks,
        room = DC_MIN(s->config->context, n_blocks ? n_blocks * DC_PAGE : INT32_MAX);
    int n_start = start ? start->n : 0,
        n_prompt = n_start + dc_random_int(random, 4, MAX_FILLER_PROMPT);
    int n_output = dc_random_int(random, 8, MAX_FILLER_OUTPUT);
    n_output = DC_MIN(n_output, room / 2);
    dc_ints prompt = { 0 };
    for (int i = 0; i < DC_MIN(n_prompt, room - n_output); i++)
        DC_PUSH(prompt,
                i < n_start ? start->at[i] : dc_random_int(random, 0, s->config->vocab - 1));
    dc_sequence *filler = dc_sequence_new(
        DC_NOT_COMPARED, &prompt, &(dc_generate){ .max_tokens = n_output, .ignore_eos = true });
    free(prompt.at);
    return filler;
}

/* Random traffic also sends the starts of the compared prompts, so that they meet in the prefix
 * cache, and requests that sample, so that a step mixes settings. */
static dc_sequence *new_background(dc_script *s)
{
    const dc_job *job = s->job;
    int kind = job->settings.workload.traffic.arrivals == DC_RANDOM_ARRIVALS
                   ? dc_random_int(&s->traffic, 0, 3)
                   : 0;
    if (kind == 0 && job->background.n) {
        const dc_request *r = &job->background.at[s->n_sent++ % job->background.n];
        return dc_sequence_new(DC_NOT_COMPARED, &r->ids, &r->generate);
    }
    dc_ints start = job->requests.at[dc_random_int(&s->traffic, 0, job->requests.n - 1)].ids;
    start.n = kind == 1 ? dc_random_int(&s->traffic, 1, start.n) : 0;
    dc_sequence *filler = new_filler(s, &s->traffic, &start);
    if (kind == 2) {
        filler->generate.temperature = filler->generate.presence_penalty = 1;
        filler->generate.seed = s->step;
    }
    return filler;
}

static int advance_clients(dc_script *s)
{
    const dc_traffic *t = &s->job->settings.workload.traffic;
    bool is_random = t->arrivals == DC_RANDOM_ARRIVALS;
    int n_cancelled = 0, n_busy = 0;
    for (client *c = s->clients; c < s->clients + t->concurrency; c++) {
        bool gives_up = c->sequence && !c->sequence->finish && is_random &&
                        dc_random_int(&s->traffic, 0, 23) == 0;
        n_cancelled += gives_up;
        if (gives_up || (c->sequence && c->sequence->finish)) {
            retire(s, c->sequence);
            *c = (client){ NULL, s->step + (is_random ? dc_random_int(&s->traffic, 0, 8) : 0) };
        }
        n_busy += c->sequence != NULL;
    }
    for (client *c = s->clients; c < s->clients + t->concurrency; c++) {
        if (c->sequence || s->step < c->next_step || (t->arrivals == DC_BURSTS && n_busy)) continue;
        if (t->arrivals == DC_RECORDED_ARRIVALS &&
            s->step < dc_job_arrival(s->job, s->n_sent) * STEPS_PER_SECOND)
            break;
        c->sequence = new_background(s);
        dc_engine_submit(s->engine, c->sequence);
    }
    return n_cancelled;
}

static dc_sequence *new_prompt(dc_script *s)
{
    const dc_job *job = s->job;
    int index = s->order[s->n_submitted++];
    const dc_request *request = &job->requests.at[index];
    dc_sequence *prompt =
        dc_sequence_new(s->pass * job->requests.n + index, &request->ids, &request->generate);
    prompt->logits_digest = dc_digest_sha256();
    if (job->settings.workload.decode_vs_prefill || s->pass == job->n_passes - 1)
        prompt->forced = request->forced;
    if (job->settings.workload.decode_vs_prefill) dc_sequence_prefill_forced(prompt);
    if (job->settings.workload.traffic.arrivals == DC_RANDOM_ARRIVALS)
        s->next_prompt_step = s->step + dc_random_int(&s->traffic, 0, 1);
    return prompt;
}

/* Half of the first fillers go ahead of the prompts, so that a prompt is not always in row 0. */
static void top_up(dc_script *s)
{
    int batch = s->job->settings.engine.batch, n_prompts = s->job->requests.n, n_kept = 0;
    for (int i = 0; i < s->in_flight.n; i++) {
        if (s->in_flight.at[i]->finish)
            dc_sequence_free(s->in_flight.at[i]);
        else
            s->in_flight.at[n_kept++] = s->in_flight.at[i];
    }
    for (s->in_flight.n = n_kept; s->in_flight.n < batch && s->step >= s->next_prompt_step;) {
        bool leads =
            s->n_submitted == 0 && s->in_flight.n < DC_MIN((batch - n_prompts + 1) / 2, batch - 1);
        DC_PUSH(s->in_flight, leads || s->n_submitted == n_prompts
                                  ? new_filler(s, &s->fillers, NULL)
                                  : new_prompt(s));
        dc_engine_submit(s->engine, s->in_flight.at[s->in_flight.n - 1]);
    }
}

int dc_script_advance(dc_script *s)
{
    int n_cancelled = 0;
    do {
        n_cancelled += advance_clients(s);
        top_up(s);
        s->step++;
    } while (!dc_engine_n_unfinished(s->engine));
    return n_cancelled;
}
