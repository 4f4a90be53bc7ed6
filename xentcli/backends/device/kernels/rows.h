// Softmax, loss or compare. `call.steps` picks the steps, so fused and tiled calls run the same code.

DEVICE Row open_row(Call call, u8 *shared) {
    Row row;
    row.team = join_team(call, shared);
    row.logits = row_span(call, row.team, call.logits, TYPE_OF(logits));
    row.other = row_span(call, row.team, call.other, TYPE_OF(other));
    row.output = row_span(call, row.team, call.output, TYPE_OF(output));
    row.class_weights = span_at(call.class_weights, REAL_TYPE, call.start, 1, call.width);
    widest weight = OP != SOFTMAX && call.weights ? POINTER(widest, call.weights)[row.team.row] : 1;
    row.label = -1, row.weight = (real)weight;
    if (OP != SOFTMAX && call.labels) row.label = (int)max(POINTER(i64, call.labels)[row.team.row], (i64)-1);
    row.live = weight != 0 && (!call.labels || row.label >= 0);
    return row;
}

// Brings the group's rows into shared memory, so that both passes cost one coalesced read.
DEVICE void stage_inputs(Call call, Row *row, u8 *shared) {
    Stage logits = stage_of(call, call.logits, row->logits.type, shared + call.logits_room);
    copy_stage(logits, true);
    row->logits.start = staged(logits, row->logits.start);
    if ((OP == COMPARE || dense(call)) && call.other_room) {
        Stage other = stage_of(call, call.other, row->other.type, shared + call.other_room);
        copy_stage(other, true);
        row->other.start = staged(other, row->other.start);
    }
    await_fetches();
    sync_group();
}

DEVICE void put_real(u64 address, Row row, real value) {
    if (address) POINTER(real, address)[row.team.row] = row.live ? value : 0;
}

DEVICE void put_class(u64 address, Row row, int index) {
    if (address) POINTER(int, address)[row.team.row] = index;
}

// Phase 2, on one lane: the per-row outputs, and the terms of the block's totals.
DEVICE void finish_row(Call call, Row row, Statistics all, Normaliser first, Normaliser second, real value) {
    put_real(call.values, row, value);
    put_class(call.predicted, row, first.predicted);
    COUNT(call, NONFINITE, row.live && !isfinite(value));
    if (OP == SOFTMAX) {
        if (call.top_indices && first.predicted < 0)
            for (int k = 0; k < call.top_k; k++)
                POINTER(int, call.top_indices)[row_offset(call, row.team, call.top_k) + k * call.inner] = -1;
        return;
    }
    int wanted = OP == COMPARE ? second.predicted : row.label;
    COUNT(call, IGNORED, !row.live);
    COUNT(call, MATCHES, row.live && first.predicted >= 0 && first.predicted == wanted);
    if (call.nll) put_real(call.nll, row, negative_log_likelihood(call, all.first, first));
    if (OP == COMPARE) {
        put_class(call.other_predicted, row, second.predicted);
        if (call.other_nll) put_real(call.other_nll, row, negative_log_likelihood(call, all.second, second));
    } else if (dense(call)) {
        put_real(call.dense_weight, row, row.weight * total(all.label_weight));
        COUNT(call, UNNORMALISED, row.live && fabs(total(all.label_sum) - 1) > call.label_tolerance);
    }
}

DEVICE real loss_of(Call call, Row row, Statistics all, Normaliser normaliser, Gradient *gradient) {
    real mass = total(all.mass), gap = total(all.gap);
    if (!soft(call)) {
        mass = call.class_weights && row.label >= 0 ? POINTER(real, call.class_weights)[row.label] : 1;
        gap = times(mass, label_gap(call, all.first));
    }
    real lse = all.first.shift * call.inverse_temperature + normaliser.log_sum;
    gradient->mass = mass;
    gradient->z_term = times(2 * call.z_loss, lse);
    gradient->scale = row.weight * call.gradient_scale;
    return row.weight * (mass * normaliser.log_sum + gap * call.inverse_temperature + times(call.z_loss, lse * lse));
}

KERNEL(rows) {
    u8 *shared = SHARED_MEMORY;
    Row row = open_row(call, shared);
    bool leads = row.team.active && row.team.lane == 0;
    if (call.logits_room) stage_inputs(call, &row, shared);

    Statistics all = empty_statistics();
    if (call.steps & REDUCE) all = reduce_tile(call, row);
    if (call.steps & LOAD_STATE) {
        Statistics tile = all;
        transfer_state(call, row, &all, false);
        if (call.steps & REDUCE) merge_statistics(call, row, &all, tile);
    }

    Normaliser first = normaliser_of(call, all.first);
    Normaliser second = OP == COMPARE ? normaliser_of(call, all.second) : first;
    Gradient gradient = {0, 0, 0};
    real value = first.predicted >= 0 && second.predicted >= 0 ? 0 : NAN;
    if (OP == LOSS) value = loss_of(call, row, all, first, &gradient);
    if (OP == COMPARE) {
        if (call.steps & EMIT) all.kl = plus(all.kl, team_sum(row.team, kl_terms(call, row, all, first, second)));
        value += total(all.kl);
    }
    if (call.steps & SAVE_STATE) {
        sync_group();  // other lanes may not have loaded it yet
        if (leads) transfer_state(call, row, &all, true);
    }
    if (call.steps & FINISH && leads) finish_row(call, row, all, first, second, value);

    if (OP != COMPARE && call.steps & EMIT) {
        // Short rows are written through shared memory too, or each store would be a scatter.
        Stage output = stage_of(call, call.output, row.output.type, shared + call.output_room);
        if (call.output_room) row.output.start = staged(output, row.output.start);
        emit_values(call, row, all.first, first, gradient);
        if (call.output_room) {
            sync_group();
            copy_stage(output, false);
        }
    }
}
