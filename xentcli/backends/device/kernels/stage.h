// Staging: keeping a group's rows in shared memory, so that they cross the memory bus once, in whole vectors.

// The bytes of a group's rows, and their copy in shared memory, which is as misaligned as they are.
typedef struct {
    u8 *original, *copy;
    int bytes;
} Stage;

// A row that is too long to stage whole has a group to itself, and leaves out its last `call->unstaged` classes.
DEVICE Stage stage_of(const Call *call, u64 address, int type, u8 *room) {
    i64 first_row = group_index() * rows_in_group(call);
    int row_bytes = call->width * size_of(type), rows = (int)min((i64)rows_in_group(call), call->rows - first_row);
    u8 *original = POINTER(u8, address) + first_row * row_bytes;
    int skew = call->aligned ? 0 : misalignment(original);
    Stage stage = {original, room + skew, rows * row_bytes - call->unstaged * size_of(type)};
    return stage;
}

DEVICE u8 *in_stage(Stage stage, const u8 *at) { return stage.copy + (int)(at - stage.original); }

// The whole group copies: vectors in the middle, and single bytes before and after them.
DEVICE void copy_stage(const Call *call, Stage stage, const bool fetching) {
    u8 *to = fetching ? stage.copy : stage.original, *from = fetching ? stage.original : stage.copy;
    int head = call->aligned ? 0 : min(-misalignment(stage.original) & 15, stage.bytes);
    int tail = head + ((stage.bytes - head) & ~15);
    ROLLED for (int at = head + 16 * thread_index(); at < tail; at += 16 * call->threads) {
        if (fetching) fetch_vector(to + at, from + at);
        else *(uint4 *)(to + at) = *(const uint4 *)(from + at);
    }
    int edge = thread_index() < head ? thread_index() : thread_index() + tail - head;
    if (!call->aligned && edge < stage.bytes) to[edge] = from[edge];
}

// A row's values in one of the input tiles.
typedef struct {
    // The tile's address. With seats it is shifted, so that this row's usual offset leads to its seat.
    u64 address;
    Span span, bias;
    bool has_bias, staged;
    u8 *copy;
} Input;

// A tile of products holds only the rows that count, each in its seat, and still lacks the head's bias.
DEVICE Input input_at(const Call *call, Team team, u64 address, int type, u64 seats, u64 bias) {
    if (seats) {
        i64 seat = max(POINTER(i64, seats)[team.row], (i64)0);
        address += (seat - team.row) * call->tile_width * size_of(type);
    }
    Span span = row_span(call, team, address, type);
    Input input = {address, span, span_at(bias, type, call->tile_offset, 1, call->width), bias != 0, false, span.start};
    input.bias.aligned = true;
    return input;
}

// The copy is complete after `await_fetches` and a barrier.
DEVICE void stage_input(const Call *call, Input *input, u8 *room, bool wanted) {
    Stage stage = stage_of(call, input->address, input->span.type, room);
    if (wanted) copy_stage(call, stage, true);
    input->staged = true, input->copy = in_stage(stage, input->span.start);
}

// Whether the chunk is read from the copy. An unaligned one needs the chunk after it there too.
DEVICE bool is_staged(const Call *call, Input input, int first) {
    return input.staged && (!call->unstaged || first + 2 * CHUNK <= call->width - call->unstaged);
}

DEVICE Span span_for(const Call *call, Input input, int first) {
    if (is_staged(call, input, first)) input.span.start = input.copy;
    return input.span;
}

// How many chunks ahead a lane prefetches. Unlike a load, a prefetch takes no registers.
#define PREFETCHED_CHUNKS 2

// Starts fetching the lane's chunk that comes `steps` after the one at `first`.
DEVICE void prefetch_chunk(const Call *call, Input input, int first, int steps) {
    first += steps * call->lanes * CHUNK;
    if ((u32)first < (u32)call->width && !is_staged(call, input, first))
        prefetch_line(input.span.start + first * input.span.step);
}
