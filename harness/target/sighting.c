#include "harness/target/sighting.h"

#include "harness/result/output.h"

static int prompt_length_of(const dc_track *track)
{
    int tap = dc_graph_find_role(track->graph, DC_ROLE_LOGITS), n = 0;
    while (n < track->tokens.n && !dc_track_row(track, (dc_site){ tap, n }).is_recorded)
        n++;
    return n + 1;
}

/* Below 0 if it is another prompt. The output may be a faulty one, so that only has to fit best. */
static int likeness(const dc_track *track, const dc_output *answer)
{
    int n = answer->n_prompt, n_alike = 0;
    if (prompt_length_of(track) != n || track->tokens.n < n) return -1;
    for (int i = 0; i < DC_MIN(answer->prompt_ids.n, n); i++)
        if (track->tokens.at[i] >= 0 && track->tokens.at[i] != answer->prompt_ids.at[i]) return -1;
    while (n_alike < DC_MIN(answer->ids.n, track->tokens.n - n) &&
           track->tokens.at[n + n_alike] == answer->ids.at[n_alike])
        n_alike++;
    return 2 * n_alike + (track->tokens.n - n <= answer->ids.n);
}

static int find_request(dc_recording *recording, const dc_sighting *s, const dc_ints *taken)
{
    dc_output answer = dc_output_read(s->answer);
    int found = -1, best = -1;
    for (int request = s->first; request < s->end; request++) {
        dc_track track = dc_recording_track(recording, request);
        int own = likeness(&track, &answer);
        for (int i = taken->n - 1; own > best && i >= 0 && taken->at[i] >= s->first; i--)
            if (taken->at[i] == request) own = -1;
        if (own > best) found = request;
        best = DC_MAX(best, own);
    }
    dc_output_release(&answer);
    return found;
}

static void add_evidence(json_t *request, const dc_track *track)
{
    int batch = 1, n_cached = 0;
    for (int i = 0; i < track->tokens.n; i++) {
        dc_row row = dc_track_row(track, (dc_site){ 0, i });
        n_cached += row.is_inherited;
        if (!row.is_inherited) batch = DC_MAX(batch, row.n_step_requests);
    }
    dc_json_extend(request, json_pack("{si si}", "batch", batch, "cached_tokens", n_cached));
}

dc_status dc_sightings_settle(dc_recording *recording, json_t *requests, json_t *violation,
                              const dc_sightings *sightings, dc_error *err)
{
    dc_ints numbers = { 0 };
    int culprit = -1;
    for (int i = 0; i < sightings->n; i++) {
        DC_PUSH(numbers, 0);
        numbers.at[i] = find_request(recording, &sightings->at[i], &(dc_ints){ numbers.at, i });
        if (numbers.at[i] < 0) {
            free(numbers.at);
            return dc_fail(err,
                           "the probe saw no request with the tokens of an answer, so that answer "
                           "came from another process, or from a cache in front of the server");
        }
        dc_track track = dc_recording_track(recording, numbers.at[i]);
        add_evidence(json_array_get(requests, i), &track);
        if (numbers.at[i] == dc_json_int(violation, "request")) culprit = i;
    }
    dc_json_extend(violation, json_pack("{si sb}", "request", DC_MAX(culprit, 0), "in_neighbour",
                                        culprit < 0));
    dc_recording_renumber(recording, numbers);
    return DC_OK;
}

void dc_sightings_release(dc_sightings *sightings)
{
    for (int i = 0; i < sightings->n; i++)
        json_decref(sightings->at[i].answer);
    free(sightings->at);
}
