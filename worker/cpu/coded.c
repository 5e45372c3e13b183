#include "cpu/coded.h"

#include <stdlib.h>
#include <string.h>

/* Where a row's first group goes. Its words and its other groups follow PANEL apart. */
static uint32_t *row_start(const struct weight *weight, const struct loaded_weight *loaded, uint32_t row)
{
    if (loaded->layout != LAYOUT_GATED)
        return panel_words(loaded, row / PANEL) + row % PANEL;
    uint32_t n_gates = weight->n_rows / 2, gate = row % n_gates;
    return panel_words(loaded, gate / STRIP) + (row < n_gates ? 0 : STRIP) + gate % STRIP;
}

static void place_row(const struct weight *weight, const uint8_t *codes, const packed_group *groups,
                      uint32_t *out)
{
    size_t n_bytes = packed_row_bytes(weight),
           group_words = DIV_UP(weight->group, word_codes(weight->format));
    for (size_t at = 0, i = 0; at < n_bytes; at += sizeof *out, i++) {
        uint32_t *word = out + (i + i / group_words + 1) * PANEL;
        if (at + sizeof *word <= n_bytes)
            memcpy(word, codes + at, sizeof *word);
        else
            memcpy(word, codes + at, n_bytes - at);
    }
    for (size_t g = 0, n_groups = packed_row_groups(weight); g < n_groups; g++)
        out[g * (group_words + 1) * PANEL] = groups[g];
}

enum status coded_load(const struct weight *weight, const struct loaded_weight *loaded, struct reader *reader,
                       struct error *err)
{
    size_t row_bytes = packed_row_bytes(weight), n_groups = packed_row_groups(weight);
    enum status status = STATUS_OK;
    for (uint32_t part = 0, row = 0; part < weight->n_parts && !status; part++) {
        size_t n_rows = packed_part_rows(weight, part);
        uint8_t *codes = malloc(n_rows * row_bytes);
        packed_group *groups = malloc(n_rows * n_groups * sizeof *groups);
        status = codes && groups ? packed_read(weight, part, reader, codes, groups, err)
                                 : fail(err, STATUS_INTERNAL, "out of memory for reading weights");
        for (size_t r = 0; r < n_rows && !status; r++)
            place_row(weight, codes + r * row_bytes, groups + r * n_groups, row_start(weight, loaded, row++));
        free(codes);
        free(groups);
    }
    return status;
}
