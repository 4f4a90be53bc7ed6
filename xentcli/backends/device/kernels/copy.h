// Copies between strided arrays of four axes. `call.lanes` threads share a run of the last axis.

DEVICE void copy_element(Call call, u64 to, u64 from) {
    if (is_whole_kind(call.source_kind) && is_whole_kind(call.target_kind))
        store_whole(to, call.size, load_whole(from, call.source_kind, call.source_size));
    else if (call.source_kind)
        store_number(to, call.target_kind, call.size, load_number(from, call.source_kind, call.source_size));
    else if (call.size == 16) *POINTER(uint4, to) = *POINTER(uint4, from);
    else if (call.size == 8) *POINTER(u64, to) = *POINTER(u64, from);
    else if (call.size == 4) *POINTER(u32, to) = *POINTER(u32, from);
    else if (call.size == 2) *POINTER(u16, to) = *POINTER(u16, from);
    else *POINTER(u8, to) = *POINTER(u8, from);
}

KERNEL(copy) {
    i64 run = group_index() * (thread_count() / call.lanes) + thread_index() / call.lanes;
    i64 runs_in_line = (call.length3 + call.run_length - 1) / call.run_length;
    i64 line = run / runs_in_line, start = (run - line * runs_in_line) * call.run_length;
    i64 plane = line / call.length2, at2 = line - plane * call.length2;
    i64 at0 = plane / call.length1, at1 = plane - at0 * call.length1;
    if (at0 >= call.length0) return;
    u64 to = call.target + at0 * call.target_step0 + at1 * call.target_step1 + at2 * call.target_step2;
    u64 from = call.source + at0 * call.source_step0 + at1 * call.source_step1 + at2 * call.source_step2;
    i64 end = min(start + call.run_length, call.length3);
    for (i64 at = start + thread_index() % call.lanes; at < end; at += call.lanes)
        copy_element(call, to + at * call.target_step3, from + at * call.source_step3);
}
