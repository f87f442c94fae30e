// A filter of one tap with a stride meets only some of the input's positions. A copy of those has no stride.

typedef struct {
    long samples, channels, is_last;
    long sizes[3], strides[3];  // of depth, height and width
} Input;

INLINE long met(const Input *input, int axis) { return CEIL(input->sizes[axis], input->strides[axis]); }
INLINE long met_volume(const Input *input) { return met(input, 0) * met(input, 1) * met(input, 2); }

INLINE int is_strided(const Input *input) {
    return met_volume(input) < input->sizes[0] * input->sizes[1] * input->sizes[2];
}

INLINE void *reserve_copy(const Input *input) {
    return reserve(sizeof(float) * is_strided(input) * input->samples * input->channels * met_volume(input));
}

// `columns` of `size` floats each.
OUTLINE void copy_row(const float *from, long from_step, float *to, long to_step, long columns, long size) {
    for (long w = 0; size == 1 && w < columns; w++) to[w * to_step] = from[w * from_step];
    for (long w = 0; size > 1 && w < columns; w++)
        __builtin_memcpy(to + w * to_step * size, from + w * from_step * size, sizeof(float) * size);
}

// These two are called by every thread of a team.

OUTLINE void copy_met(const Input *input, const float *x, float *copy) {
    const long *sizes = input->sizes, *strides = input->strides;
    long size = input->is_last ? input->channels : 1, volumes = input->samples * input->channels / size;
    long planes = met(input, 0), rows = met(input, 1), columns = met(input, 2);
#pragma omp for
    for (long plane = 0; plane < volumes * planes; plane++) {
        long top = (plane / planes * sizes[0] + plane % planes * strides[0]) * sizes[1];
        for (long h = 0; h < rows; h++) {
            const float *from = x + (top + h * strides[1]) * sizes[2] * size;
            copy_row(from, strides[2], copy + (plane * rows + h) * columns * size, 1, columns, size);
        }
    }
}

// The reverse. The positions that are not met get the bias.
OUTLINE void spread_met(const Input *input, const float *copy, const float *bias, float *x) {
    const long *sizes = input->sizes, *strides = input->strides;
    long size = input->is_last ? input->channels : 1, volumes = input->samples * input->channels / size;
    long planes = met(input, 0), rows = met(input, 1), columns = met(input, 2), row = sizes[2] * size;
#pragma omp for
    for (long plane = 0; plane < volumes * sizes[0]; plane++) {
        long volume = plane / sizes[0], d = plane % sizes[0];
        float *to = x + plane * sizes[1] * row;
        copy_row(bias + (input->is_last ? 0 : volume % input->channels), 0, to, 1, sizes[2], size);
        for (long done = row, all = sizes[1] * row; done < all; done *= 2)
            __builtin_memcpy(to + done, to, sizeof(float) * MIN(done, all - done));
        const float *from = copy + (volume * planes + d / strides[0]) * rows * columns * size;
        for (long h = 0; d % strides[0] == 0 && h < rows; h++)
            copy_row(from + h * columns * size, 1, to + h * strides[1] * row, strides[2], columns, size);
    }
}
