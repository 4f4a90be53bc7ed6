// Copies between strided arrays of four axes. `call.lanes` threads share a stretch of the last axis.
#include "numbers.h"

typedef struct {
    i64 length, target_step, source_step;
} Axis;

typedef struct {
    Axis axis0, axis1, axis2, axis3;
    u64 target, source;
    int target_kind, source_kind, source_size;
    int size, converts;  // the bytes of a target element, or of what is copied at a time if none is converted
    int lanes, stretch;
} Call;

DEVICE void copy_element(Call call, u64 to, u64 from) {
    if (call.converts && is_whole_kind(call.source_kind) && is_whole_kind(call.target_kind))
        store_whole(to, call.size, load_whole(from, call.source_kind, call.source_size));
    else if (call.converts)
        store_number(to, call.target_kind, call.size, load_number(from, call.source_kind, call.source_size));
    else if (call.size == 16) *POINTER(uint4, to) = *POINTER(uint4, from);
    else if (call.size == 8) *POINTER(u64, to) = *POINTER(u64, from);
    else if (call.size == 4) *POINTER(u32, to) = *POINTER(u32, from);
    else if (call.size == 2) *POINTER(u16, to) = *POINTER(u16, from);
    else *POINTER(u8, to) = *POINTER(u8, from);
}

KERNEL(copy) {
    i64 number = group_index() * (thread_count() / call.lanes) + thread_index() / call.lanes;
    i64 in_line = (call.axis3.length + call.stretch - 1) / call.stretch;
    i64 line = number / in_line, start = (number - line * in_line) * call.stretch;
    i64 plane = line / call.axis2.length, at2 = line - plane * call.axis2.length;
    i64 at0 = plane / call.axis1.length, at1 = plane - at0 * call.axis1.length;
    if (at0 >= call.axis0.length) return;
    u64 to = call.target + at0 * call.axis0.target_step + at1 * call.axis1.target_step + at2 * call.axis2.target_step;
    u64 from = call.source + at0 * call.axis0.source_step + at1 * call.axis1.source_step + at2 * call.axis2.source_step;
    i64 end = min(start + call.stretch, call.axis3.length);
    for (i64 at = start + thread_index() % call.lanes; at < end; at += call.lanes)
        copy_element(call, to + at * call.axis3.target_step, from + at * call.axis3.source_step);
}
