#include <assert.h>
#include <string.h>

#include "sched/beams.h"
#include "sched/internal.h"
#include "sched/lookup.h"

static void fail_request(struct sched *sched, struct request *request, enum pick_outcome outcome,
                         uint32_t position)
{
    if (outcome == PICK_ALL_BANNED)
        error_set(&request->error, STATUS_INVALID,
                  "every token is banned at position %u, by bad_tokens, bad_words, logit_bias or min_tokens",
                  position);
    else
        error_set(&request->error, STATUS_NUMERIC,
                  "the logits for position %u are not finite; if the worker runs in f16, try --dtype bf16, "
                  "and if its KV is int8, --kv-dtype auto",
                  position);
    sched_finish_all(sched, request, FINISH_FAILED);
}

static void take_scores(struct sched *sched, struct request *request, const struct pick_result *scores,
                        uint32_t n_scores)
{
    sched_announce(sched, request);
    for (const struct pick_result *score = scores; score < scores + n_scores; score++) {
        if (score->outcome != PICK_DONE) {
            fail_request(sched, request, score->outcome, request->n_scores + 1);
            return;
        }
        request->scores[request->n_scores++] = score->logprob;
    }
}

static void take_token(struct sched *sched, struct sequence *sequence, const struct pick_result *picked)
{
    struct request *request = sequence->request;
    if (request->settings.search.width == 1)
        sequence->sum += tally_score(&sequence->tally, &request->steering, picked->token, picked->logprob);
    sequence_append(sequence, picked->token, picked->logprob, sequence);
    tally_add(&sequence->tally, &request->steering, picked->token);
    sequence->watch = watch_after(sequence->watch, &request->stopping, picked->token);
    if (request->lookup)
        lookup_follow(request->lookup, sequence);
    sequence->n_unread--;
    sched->n_generated++;
    sched_announce(sched, request);

    if (sequence->watch.has_stopped)
        sched_finish(sched, sequence, FINISH_STOP);
    else if (sequence_n_output(sequence) == request->settings.max_tokens)
        sched_finish(sched, sequence, FINISH_LENGTH);
}

static void take_children(struct sched *sched, struct sequence *beam, const struct ranked_token *ranked)
{
    struct request *request = beam->request;
    enum search_progress progress = search_take(beam, ranked, sched);
    if (progress == SEARCH_ALL_BANNED)
        fail_request(sched, request, PICK_ALL_BANNED, beam->n_tokens);
    if (progress != SEARCH_ENDED)
        return;
    for (uint32_t i = 0; i < request->n_choices; i++)
        sched->n_generated += sequence_n_output(request->choices[i]);
    sched_finish_all(sched, request, FINISH_STOP);
}

static void take_pick(struct sched *sched, struct sequence *sequence, const struct pick_result *picked,
                      const struct ranked_token *ranked)
{
    struct request *request = sequence->request;
    size_t n_top = request->settings.n_top;
    sequence_make_room(sequence);
    memcpy(sequence->top + sequence_slot(sequence, sequence_n_output(sequence)) * n_top, ranked,
           n_top * sizeof *ranked);
    if (request->search && picked->outcome != PICK_NOT_FINITE)
        take_children(sched, sequence, ranked);
    else if (picked->outcome == PICK_DONE)
        take_token(sched, sequence, picked);
    else
        fail_request(sched, request, picked->outcome, sequence->n_tokens);
}

static void take_picks(struct sched *sched, const struct seat *seat, const struct step *step,
                       const struct step_result *result)
{
    uint32_t pick = seat->pick;
    do
        take_pick(sched, seat->sequence, &result->picks[pick],
                  result->ranked + step->picks[pick].first_ranked);
    while (drafts_accept(sched, seat, step, ++pick));
}

static void take_seat(struct sched *sched, const struct seat *seat, const struct step *step,
                      const struct step_result *result)
{
    struct sequence *sequence = seat->sequence;
    if (seat->n_scores > 0)
        take_scores(sched, sequence->request, result->picks + seat->first_score, seat->n_scores);
    if (sequence->finish)
        return;
    if (seat->pick != NO_PICK)
        take_picks(sched, seat, step, result);
    else if (seat->catches_up)
        sched_finish(sched, sequence, FINISH_LENGTH);
}

static void unpin_all(struct pages *pool, const struct step *step)
{
    for (uint32_t i = 0; i < step->n_copies; i++) {
        pages_unpin(pool, &step->copies[i].from, 1);
        pages_unpin(pool, &step->copies[i].to, 1);
    }
    pages_unpin(pool, step->pages, step->n_pages);
}

void sched_take(struct sched *sched, const struct step_result *result)
{
    assert(sched_n_in_flight(sched) > 0);
    sched->is_holding_back = false;
    uint32_t index = sched->n_taken++ % MAX_FLIGHTS;
    const struct flight *flight = &sched->flights[index];
    for (uint32_t i = 0; i < flight->n_seats; i++) {
        const struct seat *seat = &flight->seats[i];
        if (!seat->sequence)
            continue;
        seat->sequence->seats[index] = NULL;
        take_seat(sched, seat, &flight->step, result);
    }
    unpin_all(&sched->pool, &flight->step);
}
