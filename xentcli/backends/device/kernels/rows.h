// The kernel of every row job. `call->steps` picks its steps, so whole and tiled rows run the same code.
#include "schema_lists.h"
#include "elements.h"
#include "arithmetic.h"
#include "schema_structs.h"

typedef struct {
    // The address of each of the schema's operands and columns, or 0; and NAME_type where its dtype can vary.
#include "schema_arrays.h"
    u64 logits_seats, logits_bias, other_seats, other_bias;  // of a tile that is a `ProductTile`
    u64 state, kept_listed;            // what tiled rows keep between launches
    u64 terms, segment_terms, counts;  // where the rows add to the totals; see totals.py
    u64 ignored_label;                 // widened as the labels are; valid if `ignores_label` is set
    i64 rows, inner;
    // A launch covers `width` classes from `tile_offset` in the tile; the first is class `start`.
    i64 tile_width, tile_offset;
    int width, start, steps, ignores_label;
    int listed, top_k;  // K, of the target's top k and of the one that is written
    // geometry.py sets these.
    int threads, lanes, lane_bits;
    int aligned;  // every row of the tile's arrays starts at a multiple of 16 bytes
    int stages_inputs, stages_output;
    int unstaged;                              // how many of a row's last classes find no room in shared memory
    int logits_room, other_room, output_room;  // where in shared memory each array is staged
    Constants k;
} Call;

#include "formulas.h"
#include "divergences.h"
#include "merging.h"
#include "team.h"
#include "stage.h"
#include "inputs.h"
#include "distribution.h"
#include "reduce.h"
#include "compare.h"
#include "results.h"
#include "emit.h"

DEVICE void stage_inputs(const Call *call, Place *place, bool live, u8 *shared) {
    // Waiting for the label delays the copy. That pays only with one row in a group, whose copy it can skip.
    bool wanted = rows_in_group(call) > 1 || live;
    stage_input(call, &place->logits, shared + call->logits_room, wanted);
    if (has_other(call)) stage_input(call, &place->other, shared + call->other_room, wanted);
    await_fetches();
    sync_group();
}

DEVICE void emit_row(const Call *call, Place *place, Row *row, u8 *shared) {
    Stage output = stage_of(call, call->output, call->output_type, shared + call->output_room);
    if (call->stages_output) place->output.start = in_stage(output, place->output.start);
    emit_values(call, place, row);
    if (call->stages_output) {
        sync_group();
        copy_stage(call, output, false);
    }
}

DEVICE void run_steps(const Call *call, u8 *shared) {
    const Constants *k = &call->k;
    Place place = place_of(call, shared);
    bool leads = place.team.active && place.team.lane == 0;
    Row row = open_row(call, &place);
    if (call->stages_inputs) stage_inputs(call, &place, row.live, shared);

    Carry carry = {0};
    if (call->steps & REDUCE) reduce_tile(call, &place, &row);
    if (call->steps & COMPARE) {
        if (!(call->steps & REDUCE)) transfer_state(call, place.team, &row, &carry, false), settle(k, &row, &carry);
        take_logs(k, &row);
        if (HAS(LISTED)) compare_listed(call, &place, &row);
        else compare_tile(call, &place, &row);
    }
    if (call->steps & LOAD_STATE) {
        Row tile = row;
        transfer_state(call, place.team, &row, &carry, false);
        if (call->steps & REDUCE) merge_tile(k, &row, &carry, &tile, call->start);
        else if (call->steps & COMPARE) add_compared(k, &row, &carry, tile.compared);
    } else {
        start_merging(k, &row, &carry);
    }
    if (call->steps & COUNT_RANK) row.rank += classes_before_label(call, &place, &row);
    if (call->steps & SAVE_STATE) {
        if (HAS(LISTED) && call->steps & REDUCE) keep_listed(call, &place, &row);
        sync_group();  // other lanes may not have loaded the state yet
        if (leads) transfer_state(call, place.team, &row, &carry, true);
    }

    if (call->steps & LOAD_STATE) settle(k, &row, &carry);
    take_logs(k, &row);
    if (call->steps & FINISH) {
        take_value(k, &row);
        if (leads) put_results(call, place.team, &row);
    }
    if (call->steps & EMIT) emit_row(call, &place, &row, shared);
}

KERNEL(rows) {
    Call known = call;
    PINS
    run_steps(&known, SHARED_MEMORY);
}
