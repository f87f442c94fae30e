// A copy that turns a matrix on its side.

// to[j][i] becomes, or gains, from[i][j].
INLINE void transpose(long rows, long columns, const float *from, long from_row, float *to, long to_row, int add) {
    long whole_rows = rows - rows % 4, whole_columns = columns - columns % 4;
    ROLLED for (long i = 0; i < whole_rows; i += 4) {
        ROLLED for (long j = 0; j < whole_columns; j += 4) {
            quad q[4];
            UNROLLED for (int r = 0; r < 4; r++) q[r] = *(const quad *)(from + (i + r) * from_row + j);
            transpose_square(q);
            UNROLLED for (int r = 0; r < 4; r++) {
                quad *place = (quad *)(to + (j + r) * to_row + i);
                if (add) q[r] += *place;
                *place = q[r];
            }
        }
    }
    ROLLED for (long i = whole_columns < columns ? 0 : whole_rows; i < rows; i++) {
        ROLLED for (long j = i < whole_rows ? whole_columns : 0; j < columns; j++) {
            float *place = to + j * to_row + i, value = from[i * from_row + j];
            *place = add ? *place + value : value;
        }
    }
}
