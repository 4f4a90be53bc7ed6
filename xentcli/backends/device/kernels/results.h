// What a launch leaves for each row: its state between tiles, or its columns and its part in the totals.

// The state is `(fields, rows)`, and each field takes the room of a real.
DEVICE void transfer_state(const Call *call, Team team, Row *row, Carry *carry, const bool saving) {
    const Constants *k = &call->k;
    real *at = POINTER(real, call->state) + team.row;
#define TRANSFER(type, field, needs) \
    if (HAS_ALL(needs)) { \
        if (saving) *(type *)at = field; \
        else field = *(type *)at; \
        at += call->rows; \
    }
    EACH_KEPT(TRANSFER)
#undef TRANSFER
}

// Adds to one of the totals' counts, in the group's copy of them.
#define COUNT(call, name, amount) \
    if (amount) atomic_increase((call)->counts + 4 * ((group_index() & (SLOTS - 1)) * SLOT_WORDS + COUNT_##name), (u32)(amount))

// In an unsigned type, -1 becomes the largest value.
DEVICE void put_integer(u64 address, int type, i64 index, int value) {
    if (type == UINT8) POINTER(u8, address)[index] = (u8)value;
    else if (type == UINT16) POINTER(u16, address)[index] = (u16)value;
    else POINTER(int, address)[index] = value;
}

// One lane of the team does this.
DEVICE void put_results(const Call *call, Team team, const Row *row) {
    const Constants *k = &call->k;
#define PUT_REAL(name) \
    if (call->name) POINTER(real, call->name)[team.row] = if_live(row, name##_of(k, row));
    EACH_REAL_COLUMN(PUT_REAL)
#define PUT_INTEGER(name) \
    if (call->name) put_integer(call->name, call->name##_type, team.row, row->live ? name##_of(k, row) : -1);
    EACH_INT_COLUMN(PUT_INTEGER)

    // totals.h adds these up in a fixed order, which atomic additions would not keep.
    real *term = POINTER(real, call->terms) + team.row;
#define PUT_TERM(name, needs) \
    if (HAS_ALL(needs)) *term = name##_term(k, row), term += call->rows;
    EACH_ROW_SUM(PUT_TERM)
    // An ignored row's term is marked as -0. Adding 0 to a live row's term ensures that it is never -0.
    term = POINTER(real, call->segment_terms) + team.row;
#define PUT_SEGMENT_TERM(name, needs) \
    if (HAS_ALL(needs) && call->segment_terms) *term = row->live ? name##_term(k, row) + ZEROS : -ZEROS, term += call->rows;
    EACH_SEGMENT_SUM(PUT_SEGMENT_TERM)
#define COUNT_ROW(name, needs) \
    if (HAS_ALL(needs) && name##_term(k, row)) COUNT(call, name, 1);
    EACH_ROW_COUNT(COUNT_ROW)

    if (call->top_indices && !(row->live && is_valid(&row->model)))
        for (int place = 0; place < call->top_k; place++)
            POINTER(int, call->top_indices)[row_offset(call, team, call->top_k) + place * call->inner] = -1;
}
