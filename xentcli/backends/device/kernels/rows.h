// Softmax, loss or compare. `job.steps` picks the steps, so fused and tiled calls run the same code.

DEVICE Row open_row(Job job, u8 *shared) {
    Row row;
    row.team = join_team(job, shared);
    row.logits = row_span(job, row.team, job.logits, TYPE_OF(logits));
    row.other = row_span(job, row.team, job.other, TYPE_OF(other));
    row.output = row_span(job, row.team, job.output, TYPE_OF(output));
    row.class_weights = span_at(job.class_weights, REAL_TYPE, job.start, 1, job.width);
    widest weight = OP != SOFTMAX && job.weights ? POINTER(widest, job.weights)[row.team.row] : 1;
    row.label = -1, row.weight = (real)weight;
    if (OP != SOFTMAX && job.labels) row.label = (int)max(POINTER(i64, job.labels)[row.team.row], (i64)-1);
    row.live = weight != 0 && (!job.labels || row.label >= 0);
    return row;
}

// Brings the group's rows into shared memory, so that both passes cost one coalesced read.
DEVICE void stage_inputs(Job job, Row *row, u8 *shared) {
    Stage logits = stage_of(job, job.logits, row->logits.type, shared + job.logits_room);
    copy_stage(logits, true);
    row->logits.start = staged(logits, row->logits.start);
    if ((OP == COMPARE || dense(job)) && job.other_room) {
        Stage other = stage_of(job, job.other, row->other.type, shared + job.other_room);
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

// Step 2, on one lane: the per-row outputs, and the terms of the block's totals.
DEVICE void finish_row(Job job, Row row, Statistics all, Normaliser first, Normaliser second, real value) {
    put_real(job.values, row, value);
    put_class(job.predicted, row, first.predicted);
    COUNT(job, NONFINITE, row.live && !isfinite(value));
    if (OP == SOFTMAX) {
        if (job.top_indices && first.predicted < 0)
            for (int k = 0; k < job.top_k; k++)
                POINTER(int, job.top_indices)[row_offset(job, row.team, job.top_k) + k * job.inner] = -1;
        return;
    }
    int wanted = OP == COMPARE ? second.predicted : row.label;
    COUNT(job, IGNORED, !row.live);
    COUNT(job, MATCHES, row.live && first.predicted >= 0 && first.predicted == wanted);
    if (job.nll) put_real(job.nll, row, negative_log_likelihood(job, all.first, first));
    if (OP == COMPARE) {
        put_class(job.other_predicted, row, second.predicted);
        if (job.other_nll) put_real(job.other_nll, row, negative_log_likelihood(job, all.second, second));
    } else if (dense(job)) {
        put_real(job.dense_weight, row, row.weight * total(all.label_weight));
        COUNT(job, UNNORMALISED, row.live && fabs(total(all.label_sum) - 1) > job.label_tolerance);
    }
}

DEVICE real loss_of(Job job, Row row, Statistics all, Normaliser normaliser, Gradient *gradient) {
    real mass = total(all.mass), gap = total(all.gap);
    if (!soft(job)) {
        mass = job.class_weights && row.label >= 0 ? POINTER(real, job.class_weights)[row.label] : 1;
        gap = times(mass, label_gap(job, all.first));
    }
    real lse = all.first.shift * job.inverse_temperature + normaliser.log_sum;
    gradient->mass = mass;
    gradient->z_term = times(2 * job.z_loss, lse);
    gradient->scale = row.weight * job.gradient_scale;
    return row.weight * (mass * normaliser.log_sum + gap * job.inverse_temperature + times(job.z_loss, lse * lse));
}

KERNEL(rows) {
    u8 *shared = SHARED_MEMORY;
    Row row = open_row(job, shared);
    bool leads = row.team.active && row.team.lane == 0;
    if (job.logits_room) stage_inputs(job, &row, shared);

    Statistics all = empty_statistics();
    if (job.steps & REDUCE) all = reduce_tile(job, row);
    if (job.steps & LOAD_STATE) {
        Statistics tile = all;
        transfer_state(job, row, &all, false);
        if (job.steps & REDUCE) merge_statistics(job, row, &all, tile);
    }

    Normaliser first = normaliser_of(job, all.first);
    Normaliser second = OP == COMPARE ? normaliser_of(job, all.second) : first;
    Gradient gradient = {0, 0, 0};
    real value = first.predicted >= 0 && second.predicted >= 0 ? 0 : NAN;
    if (OP == LOSS) value = loss_of(job, row, all, first, &gradient);
    if (OP == COMPARE) {
        if (job.steps & EMIT) all.kl = plus(all.kl, team_sum(row.team, kl_terms(job, row, all, first, second)));
        value += total(all.kl);
    }
    if (job.steps & SAVE_STATE) {
        sync_group();  // other lanes may not have loaded it yet
        if (leads) transfer_state(job, row, &all, true);
    }
    if (job.steps & FINISH && leads) finish_row(job, row, all, first, second, value);

    if (OP != COMPARE && job.steps & EMIT) {
        // Short rows are written through shared memory too, or each store would be a scatter.
        Stage output = stage_of(job, job.output, row.output.type, shared + job.output_room);
        if (job.output_room) row.output.start = staged(output, row.output.start);
        emit_values(job, row, all.first, first, gradient);
        if (job.output_room) {
            sync_group();
            copy_stage(output, false);
        }
    }
}
