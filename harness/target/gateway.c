#include "harness/target/gateway.h"

#include "harness/target/asks.h"

#define ADVICE \
    "a cache in front of the model replays it. Turn that off, or go to the server behind it"

/* The server has not seen it before, in an earlier check either. */
static json_t *new_ask(dc_sender *s, int n_tokens)
{
    int number = (int)((s->link->nonce + s->link->load.n_requests) % 1000000);
    return dc_ask_timed(s->job, 2000 + number, n_tokens);
}

/* Takes `asks` over. NULL if the server refuses one. */
static json_t *answers_to(dc_sender *s, json_t *asks)
{
    json_t *answers = json_array();
    int n_retries = s->n_retries;
    s->timings.n = 0;
    dc_status st = dc_send_in_turn(answers, s, asks, &(dc_error){ "" });
    s->n_retries = n_retries;
    json_decref(asks);
    if (st != DC_OK) json_decref(answers);
    return st == DC_OK ? answers : NULL;
}

/* A prefix cache saves only the prefill, which is why the prompt is short and the output is not. */
bool dc_gateway_is_too_quick(const dc_timing *first, const dc_timing *again)
{
    double seconds = again->received - again->sent;
    return again->reported > 2 * seconds + 0.01 ||
           (again->n_tokens >= 8 && first->received - first->sent > 8 * seconds);
}

/* For replies with no id, or with a new one each time. A stall can mislead a round either way, so
 * quick rounds must lead by several. One round clears most servers. */
static dc_status refuse_by_time(dc_sender *s, dc_error *err)
{
    enum { SURE_LEAD = 6, N_TOKENS = 16 };
    for (int lead = 0; lead < SURE_LEAD;) {
        json_t *ask = new_ask(s, N_TOKENS), *answers = answers_to(s, json_pack("[Oo]", ask, ask));
        s->link->may_replay = !answers;
        json_decref(answers);
        if (s->link->may_replay) return DC_OK;
        lead += dc_gateway_is_too_quick(&s->timings.at[0], &s->timings.at[1]) ? 1 : -1;
        if (lead < 0) return DC_OK;
    }
    return dc_fail(err, "a request that is sent again gets its reply too soon to have been "
                        "decoded: " ADVICE);
}

/* Some servers give every reply one id, and some draw theirs from a few hundred. So it is a replay
 * only if the same request gets the same id twice more, and another request does not. */
static dc_status refuse_by_id(dc_sender *s, dc_error *err)
{
    json_t *answers = answers_to(s, json_pack("[OOo]", s->replayed, s->replayed, new_ask(s, 1)));
    const json_t *id = dc_json_at(json_array_get(answers, 0), "id");
    dc_status st = DC_OK;
    if (json_equal(id, dc_json_at(json_array_get(answers, 1), "id")) &&
        !json_equal(id, dc_json_at(json_array_get(answers, 2), "id")))
        st =
            dc_fail(err, "equal requests get one reply again and again, with the id %.80s: " ADVICE,
                    json_string_value(id));
    s->link->may_replay |= !answers;
    s->link->has_loose_ids = true;
    json_decref(answers);
    return st;
}

dc_status dc_gateway_refuse_replays(dc_sender *s, dc_error *err)
{
    dc_link *link = s->link;
    if (!link->launch.start.n && !link->was_tested_for_replays) DC_TRY(refuse_by_time(s, err));
    link->was_tested_for_replays = true;
    if (s->replayed && !link->has_loose_ids) DC_TRY(refuse_by_id(s, err));
    return dc_watch_check(s->watch, err);
}

dc_status dc_gateway_shift_turns(dc_sender *s, long long n_before, dc_error *err)
{
    for (long long n = s->link->load.n_requests - n_before; !(n % 2 && n % 3 && n % 5); n++)
        json_decref(answers_to(s, json_pack("[o]", new_ask(s, 1))));
    return dc_watch_check(s->watch, err);
}
