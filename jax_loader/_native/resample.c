/* Antialiased resize, flip and normalisation of RGB images, with one pass over each image and one over its result.
 *
 * It makes a strip of 32 output rows at a time, which stays in the CPU's cache. Rows are blended, the strip is turned
 * on its side so that columns can be blended in the same way, and it is turned back. Blending is integer
 * arithmetic, so the AVX2 code and the plain code give the same bits.
 */
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu.h"
#include "images.h"

enum { STRIP = 32, COLUMN = STRIP * CHANNELS, WEIGHT_BITS = 14, ONE = 1 << WEIGHT_BITS };

/* The neighbouring rows or columns that make one of the output's. A zero follows the last weight. */
typedef struct {
    int32_t first, count, bits; /* The weights have so many fractional bits. */
    const int16_t *weights;
} Taps;

static int64_t padded(int64_t size) { return (size + STRIP - 1) / STRIP * STRIP; }

/* Pillow's bilinear and bicubic filters. */
static double response(double x, int cubic) {
    x = x < 0 ? -x : x;
    if (!cubic) return x < 1 ? 1 - x : 0;
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/* Rounds each weight alone, to as many bits as the largest allows. So does PyTorch's antialiased resize of uint8. */
static void round_as_torch(Taps *axis, int64_t outputs, double start, double step, double inverse, int cubic) {
    double largest = 0;
    int32_t bits = 0;
    for (int rounding = 0; rounding < 2; rounding++) {
        for (int64_t at = 0; at < outputs; at++) {
            double centre = start + (at + 0.5) * step, total = 0;
            Taps taps = axis[at];
            for (int64_t tap = 0; tap < taps.count; tap++)
                total += response((taps.first + tap - centre + 0.5) * inverse, cubic);
            for (int64_t tap = 0; tap < taps.count; tap++) {
                double weight = response((taps.first + tap - centre + 0.5) * inverse, cubic) / total;
                largest = weight > largest ? weight : largest;
                ((int16_t *)taps.weights)[tap] = (int16_t)(weight * (1 << bits) + (weight < 0 ? -0.5 : 0.5));
            }
            axis[at].bits = bits;
        }
        while (bits < 22 && (int32_t)(0.5 + largest * (2 << bits)) < 1 << 15) bits++;
    }
}

/* The taps that stretch `start` to `stop` of an axis over `outputs`, in one allocation. */
static Taps *plan_axis(int64_t inputs, double start, double stop, int64_t outputs, const Target *target) {
    int cubic = (int)target->cubic;
    double step = (stop - start) / outputs, spread = step > 1 ? step : 1, inverse = 1 / spread;
    double reach = spread * (cubic ? 2 : 1);
    int64_t room = (int64_t)(2 * reach) + 3;
    Taps *axis = malloc(outputs * (sizeof(Taps) + room * sizeof(int16_t)));
    for (int64_t at = 0; axis && at < outputs; at++) {
        double centre = start + (at + 0.5) * step, total = 0, running = 0;
        int64_t first = larger(0, (int64_t)(centre - reach + 0.5));
        int64_t count = smaller(inputs, (int64_t)(centre + reach + 0.5)) - first;
        int16_t *weights = (int16_t *)(axis + outputs) + at * room;
        for (int64_t tap = 0; tap < count; tap++) total += response((first + tap + 0.5 - centre) * inverse, cubic);
        /* Rounding the running sum makes the weights add up to exactly one, however many there are. */
        double scale = ONE / total;
        int32_t given = 0;
        for (int64_t tap = 0; tap < count; tap++) {
            running += response((first + tap + 0.5 - centre) * inverse, cubic);
            int32_t due = (int32_t)(running * scale + ONE + 0.5) - ONE;
            weights[tap] = (int16_t)(due - given);
            given = due;
        }
        weights[count] = 0;
        axis[at] = (Taps){(int32_t)first, (int32_t)count, WEIGHT_BITS, weights};
    }
    if (axis && target->as_torch) round_as_torch(axis, outputs, start, step, inverse, cubic);
    return axis;
}

/* `out` becomes the weighted sum of the lines at `lines`, which lie `stride` apart. */
typedef void Blend(const uint8_t *lines, int64_t stride, Taps taps, int64_t length, uint8_t *out);
/* Transposes a matrix whose sides are multiples of `STRIP`. */
typedef void Turn(const uint8_t *in, int64_t rows, int64_t columns, uint8_t *out);

static inline void blend_part(const uint8_t *lines, int64_t stride, Taps taps, int count, uint8_t *restrict out) {
    int32_t sums[STRIP];
    for (int x = 0; x < count; x++) sums[x] = 1 << (taps.bits - 1);
    for (int64_t tap = 0; tap < taps.count; tap++, lines += stride)
        for (int x = 0; x < count; x++) sums[x] += taps.weights[tap] * (int16_t)lines[x];
    for (int x = 0; x < count; x++) {
        int16_t value = (int16_t)(sums[x] >> taps.bits);
        value = value < 0 ? 0 : value;
        out[x] = (uint8_t)(value > 255 ? 255 : value);
    }
}

/* The plain code has loops of a fixed length, which compilers vectorise for whichever CPU it is. */
static void blend_plain(const uint8_t *lines, int64_t stride, Taps taps, int64_t length, uint8_t *out) {
    int64_t at = 0;
    for (; at + STRIP <= length; at += STRIP) blend_part(lines + at, stride, taps, STRIP, out + at);
    if (at < length) blend_part(lines + at, stride, taps, (int)(length - at), out + at);
}

static inline void riffle_plain(const uint8_t *in, uint8_t *restrict out) {
    for (int at = 0; at < 128; at++) out[2 * at] = in[at], out[2 * at + 1] = in[at + 128];
}

/* Four riffles transpose a square with sides of 16. */
static void turn_plain(const uint8_t *in, int64_t rows, int64_t columns, uint8_t *out) {
    for (int64_t top = 0; top < rows; top += 16)
        for (int64_t left = 0; left < columns; left += 16) {
            uint8_t even[256], odd[256];
            for (int row = 0; row < 16; row++) memcpy(even + 16 * row, in + (top + row) * columns + left, 16);
            riffle_plain(even, odd), riffle_plain(odd, even), riffle_plain(even, odd), riffle_plain(odd, even);
            for (int row = 0; row < 16; row++) memcpy(out + (left + row) * rows + top, even + 16 * row, 16);
        }
}

#ifdef __x86_64__
/* With a constant number of `pairs` of taps, the compiler unrolls their loop and keeps the weights in registers. */
AVX2 __attribute__((always_inline)) static inline void blend_pairs(const uint8_t *lines, int64_t stride, Taps taps,
                                                                   int64_t pairs, int64_t length,
                                                                   uint8_t *restrict out) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (taps.bits - 1));
    int64_t last_step = taps.count % 2 ? 0 : stride; /* A lone last line is paired with itself, and a zero weight. */
    for (int64_t next = 0; next < length; next += 32) {
        int64_t at = smaller(next, length - 32); /* The last vector overlaps, so as not to read past the image. */
        __m256i sums[4] = {half, half, half, half};
        for (int64_t tap = 0; tap < 2 * pairs; tap += 2) {
            const uint8_t *line = lines + tap * stride + at;
            __m256i one = _mm256_loadu_si256((const __m256i *)line);
            __m256i other = _mm256_loadu_si256((const __m256i *)(line + (tap + 2 < 2 * pairs ? stride : last_step)));
            int32_t both;
            memcpy(&both, taps.weights + tap, sizeof both);
            __m256i weights = _mm256_set1_epi32(both);
            __m256i low = _mm256_unpacklo_epi8(one, other), high = _mm256_unpackhi_epi8(one, other);
            sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), weights));
            sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), weights));
            sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), weights));
            sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), weights));
        }
        for (int part = 0; part < 4; part++) sums[part] = _mm256_srai_epi32(sums[part], taps.bits);
        __m256i low = _mm256_packs_epi32(sums[0], sums[1]), high = _mm256_packs_epi32(sums[2], sums[3]);
        _mm256_storeu_si256((__m256i *)(out + at), _mm256_packus_epi16(low, high));
    }
}

AVX2 static void blend_avx2(const uint8_t *lines, int64_t stride, Taps taps, int64_t length, uint8_t *out) {
    int64_t pairs = (taps.count + 1) / 2;
    if (length < 32) blend_plain(lines, stride, taps, length, out);
    else if (pairs == 1) blend_pairs(lines, stride, taps, 1, length, out);
    else if (pairs == 2) blend_pairs(lines, stride, taps, 2, length, out);
    else blend_pairs(lines, stride, taps, pairs, length, out);
}

AVX2 static inline void riffle(const __m256i *in, __m256i *out) {
    for (int at = 0; at < 8; at++) {
        out[2 * at] = _mm256_unpacklo_epi8(in[at], in[at + 8]);
        out[2 * at + 1] = _mm256_unpackhi_epi8(in[at], in[at + 8]);
    }
}

/* A vector has room for two squares. */
AVX2 static void turn_avx2(const uint8_t *in, int64_t rows, int64_t columns, uint8_t *out) {
    for (int64_t top = 0; top < rows; top += STRIP)
        for (int64_t left = 0; left < columns; left += 16) {
            __m256i even[16], odd[16];
            for (int row = 0; row < 16; row++) {
                const uint8_t *line = in + (top + row) * columns + left;
                __m256i upper = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)line));
                even[row] = _mm256_inserti128_si256(upper, _mm_loadu_si128((const __m128i *)(line + 16 * columns)), 1);
            }
            riffle(even, odd), riffle(odd, even), riffle(even, odd), riffle(odd, even);
            for (int row = 0; row < 16; row++)
                _mm256_storeu_si256((__m256i *)(out + (left + row) * rows + top), even[row]);
        }
}
#endif

/* Normalises `length` values, which are whole pixels and at most a line. */
static void store(const uint8_t *line, int64_t length, const Target *target, void *restrict out) {
    int64_t item_size = target->item_size;
    const void *table = target->table;
    if (item_size == 4) {
        const float *means = table, *scales = means + target->sides[1] * CHANNELS;
        for (int64_t at = 0; at < length; at++) ((float *)out)[at] = (line[at] - means[at]) * scales[at];
    } else if (item_size == 2) {
        for (int64_t at = 0; at < length; at += CHANNELS)
            for (int channel = 0; channel < CHANNELS; channel++)
                ((uint16_t *)out)[at + channel] = ((const uint16_t *)table)[256 * channel + line[at + channel]];
    } else {
        memcpy(out, line, length);
    }
}

static int64_t columns_used(const Taps *across, int64_t count) {
    return across[count - 1].first + across[count - 1].count - across->first;
}

/* A batch is far larger than a core's cache, and waiting for memory would double the time. */
static inline void fetch_ahead(const uint8_t *bytes, int64_t count) {
    for (int64_t at = 0; at < count; at += 64) __builtin_prefetch(bytes + at, 0, 2);
}

static uint8_t *pixel_at(const Image *image, int64_t row, int64_t column) {
    return image->out + (row * image->target->sides[1] + column) * CHANNELS * image->target->item_size;
}

static void draw_border(const Image *image) {
    const Target *target = image->target;
    for (int64_t row = 0, width = target->sides[1]; row < target->sides[0]; row++) {
        int beside = image->box.start[0] <= row && row < image->box.stop[0];
        int64_t left = beside ? image->box.start[1] : width, right = beside ? image->box.stop[1] : width;
        store(target->border, left * CHANNELS, target, pixel_at(image, row, 0));
        store(target->border, (width - right) * CHANNELS, target, pixel_at(image, row, right));
    }
}

static void fill(const Image *image, const Taps *down, const Taps *across, uint8_t *scratch, int64_t room) {
    const Target *target = image->target;
    Blend *blend = blend_plain;
    Turn *turn = turn_plain;
#ifdef __x86_64__
    if (has_avx2 && !target->plain) blend = blend_avx2, turn = turn_avx2;
#endif
    int64_t height = side_of(image->box, 0), width = side_of(image->box, 1);
    int64_t left = across->first, stride = image->stride, length = width * CHANNELS;
    int64_t used = columns_used(across, width) * CHANNELS;
    uint8_t *upright = scratch, *turned = scratch + room;
    for (int64_t top = 0; top < height; top += STRIP) {
        int64_t rows = smaller(STRIP, height - top);
        for (int64_t row = 0; row < rows; row++) {
            const uint8_t *lines = image->pixels + down[top + row].first * stride + left * CHANNELS;
            blend(lines, stride, down[top + row], used, upright + row * padded(used));
        }
        turn(upright, STRIP, padded(used), turned);
        int64_t next = down[smaller(top + STRIP, height - 1)].first;
        int64_t later = down[smaller(top + 2 * STRIP, height - 1)].first;
        int64_t written = rows * CHANNELS * target->item_size;
        uint8_t *out = pixel_at(image, image->box.start[0] + top, image->box.start[1]);
        for (int64_t column = 0, line = next; column < width; column++) {
            /* The next strip's lines, a few at a time. */
            for (; (line - next) * width < (later - next) * column; line++)
                fetch_ahead(image->pixels + line * stride + left * CHANNELS, used);
            fetch_ahead(out + column * written, written);
            Taps taps = across[image->mirror ? width - 1 - column : column];
            blend(turned + (taps.first - left) * COLUMN, COLUMN, taps, COLUMN, upright + column * COLUMN);
        }
        turn(upright, padded(length), STRIP, turned);
        for (int64_t row = 0; row < rows; row++)
            store(turned + row * padded(length), length, target,
                  pixel_at(image, image->box.start[0] + top + row, image->box.start[1]));
    }
}

int resize(const Image *image) {
    const Target *target = image->target;
    int64_t height = side_of(image->box, 0), width = side_of(image->box, 1);
    Taps *down = plan_axis(image->sides[0], image->start[0], image->stop[0], height, target);
    Taps *across = plan_axis(image->sides[1], image->start[1], image->stop[1], width, target);
    uint8_t *scratch = NULL;
    if (down && across) {
        int64_t room = STRIP * padded(CHANNELS * larger(columns_used(across, width), width));
        if ((scratch = aligned_alloc(64, 2 * room))) fill(image, down, across, scratch, room);
    }
    if (height < target->sides[0] || width < target->sides[1]) draw_border(image);
    int status = scratch ? DONE : NO_MEMORY;
    free(scratch), free(across), free(down);
    return status;
}

/* The last step of `resize` alone, for one image that has the target's size. */
void normalise(const uint8_t *pixels, const Target *target, uint8_t *out) {
    int64_t length = target->sides[1] * CHANNELS;
    for (int64_t at = 0; at < target->sides[0] * length; at += length)
        store(pixels + at, length, target, out + at * target->item_size);
}
