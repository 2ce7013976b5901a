/* Mel power spectrograms. Eight frames share each vector, and go from samples to bands without leaving the cache.
 * No lane meets another, so the AVX2 code and the plain code give the same bits.
 */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"

#define INLINE static inline __attribute__((always_inline)) /* So that it is compiled for each caller's CPU. */

enum { LANES = 8, MOST_RADIX = 7 };
typedef float Lanes __attribute__((vector_size(4 * LANES)));
typedef struct {
    Lanes re, im;
} Complex;

/* As `_Tables` in audio/_mel.py. A real transform of `fft` samples is made by a complex one of half as many. */
typedef struct {
    int64_t window, hop, fft, mels, plain;
    const float *taper; /* Half of the window function. */
    const float *turns; /* The real and the imaginary part of exp(-2 pi i k / fft), for each k. */
    const int64_t *radices; /* The factors of fft / 2. */
    const int64_t *places; /* Where the transform leaves each frequency, from 0 to fft / 2. */
    const int64_t *spans; /* The first frequency of each band, and the one after its last. */
    const float *weights; /* For those frequencies, band after band. */
} Tables;

INLINE Complex plus(Complex a, Complex b) { return (Complex){a.re + b.re, a.im + b.im}; }
INLINE Complex minus(Complex a, Complex b) { return (Complex){a.re - b.re, a.im - b.im}; }
INLINE Complex over_i(Complex a) { return (Complex){a.im, -a.re}; }
INLINE Complex times(Complex a, Complex b) {
    return (Complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

INLINE Complex turn(const Tables *tables, int64_t k) {
    float re = tables->turns[2 * k], im = tables->turns[2 * k + 1];
    return (Complex){{re, re, re, re, re, re, re, re}, {im, im, im, im, im, im, im, im}};
}

/* There is silence before and after the clip. */
INLINE void cut_frames(const Tables *tables, const float *wave, int64_t samples, int64_t first, Lanes *restrict out) {
    int64_t window = tables->window, hop = tables->hop;
    memset(out + window, 0, (tables->fft - window) * sizeof *out);
    if (first >= 0 && first + (LANES - 1) * hop + window <= samples) {
        for (int64_t at = 0; at < window; at++) {
            const float *own = wave + first + at;
            Lanes samples = {own[0],       own[hop],     own[2 * hop], own[3 * hop],
                             own[4 * hop], own[5 * hop], own[6 * hop], own[7 * hop]};
            out[at] = samples * tables->taper[at];
        }
        return;
    }
    for (int64_t at = 0; at < window; at++)
        for (int lane = 0; lane < LANES; lane++) {
            int64_t sample = first + lane * hop + at;
            out[at][lane] = 0 <= sample && sample < samples ? wave[sample] * tables->taper[at] : 0;
        }
}

/* A pass splits each transform of `length` values into `radix` shorter ones, in place (decimation in frequency). */
INLINE void pass_of_four(const Tables *tables, Complex *values, int64_t length) {
    int64_t part = length / 4, step = tables->fft / length, count = tables->fft / 2;
    for (int64_t at = 0; at < part; at++) {
        Complex once = turn(tables, at * step), twice = turn(tables, 2 * at * step);
        Complex thrice = turn(tables, 3 * at * step);
        for (int64_t first = at; first < count; first += length) {
            Complex *x = values + first;
            Complex a = plus(x[0], x[2 * part]), b = minus(x[0], x[2 * part]);
            Complex c = plus(x[part], x[3 * part]), d = over_i(minus(x[part], x[3 * part]));
            x[0] = plus(a, c);
            x[part] = at ? times(plus(b, d), once) : plus(b, d);
            x[2 * part] = at ? times(minus(a, c), twice) : minus(a, c);
            x[3 * part] = at ? times(minus(b, d), thrice) : minus(b, d);
        }
    }
}

INLINE void pass(const Tables *tables, Complex *values, int64_t length, int64_t radix) {
    int64_t part = length / radix, step = tables->fft / length, count = tables->fft / 2;
    Complex roots[MOST_RADIX][MOST_RADIX], given[MOST_RADIX];
    for (int p = 1; p < radix; p++)
        for (int q = 1; q < radix; q++) roots[p][q] = turn(tables, p * q % radix * (tables->fft / radix));
    for (int64_t at = 0; at < part; at++)
        for (int64_t first = at; first < count; first += length) {
            Complex *x = values + first;
            given[0] = x[0];
            for (int q = 1; q < radix; q++) x[0] = plus(x[0], given[q] = x[q * part]);
            for (int p = 1; p < radix; p++) {
                Complex sum = given[0];
                for (int q = 1; q < radix; q++) sum = plus(sum, times(given[q], roots[p][q]));
                x[p * part] = times(sum, turn(tables, p * at * step));
            }
        }
}

/* Even samples went in as real parts and odd ones as imaginary parts, so their spectra are parted and joined. */
INLINE void powers_of(const Tables *tables, const Complex *values, Lanes *restrict powers) {
    for (int64_t k = 0, half = tables->fft / 2; 2 * k <= half; k++) {
        Complex own = values[tables->places[k]], mirrored = values[tables->places[half - k]];
        mirrored.im = -mirrored.im;
        Complex even = plus(own, mirrored), odd = times(over_i(minus(own, mirrored)), turn(tables, k));
        Complex low = plus(even, odd), high = minus(even, odd);
        powers[k] = low.re * low.re + low.im * low.im;
        powers[half - k] = high.re * high.re + high.im * high.im;
    }
}

INLINE int fill(const Tables *tables, const float *wave, int64_t samples, int64_t first, int64_t frames, float *out) {
    int64_t half = tables->fft / 2, mels = tables->mels;
    Lanes *memory = aligned_alloc(sizeof(Lanes), (3 * half + 1) * sizeof(Lanes));
    if (!memory) return 0;
    Complex *values = (Complex *)memory;
    Lanes *powers = memory + 2 * half;
    for (int64_t frame = 0; frame < frames; frame += LANES) {
        cut_frames(tables, wave, samples, first + frame * tables->hop, memory);
        const int64_t *radix = tables->radices;
        for (int64_t length = half; length > 1; length /= *radix++)
            if (*radix == 4) pass_of_four(tables, values, length);
            else pass(tables, values, length, *radix);
        powers_of(tables, values, powers);
        const float *weight = tables->weights;
        for (int64_t band = 0; band < mels; band++) {
            Lanes sum = {0};
            for (int64_t k = tables->spans[2 * band]; k < tables->spans[2 * band + 1]; k++)
                sum += powers[k] * *weight++;
            for (int lane = 0; lane < LANES && frame + lane < frames; lane++)
                out[(frame + lane) * mels + band] = sum[lane];
        }
    }
    free(memory);
    return 1;
}

#ifdef __x86_64__
AVX2 static int fill_avx2(const Tables *tables, const float *wave, int64_t samples, int64_t first, int64_t frames,
                          float *out) {
    return fill(tables, wave, samples, first, frames, out);
}
#endif

/* Fills `frames` rows of `out`. The first window starts at the sample `first`. Returns 0 if memory ran out. */
int mel_power(const Tables *tables, const float *wave, int64_t samples, int64_t first, int64_t frames, float *out) {
#ifdef __x86_64__
    if (has_avx2 && !tables->plain) return fill_avx2(tables, wave, samples, first, frames, out);
#endif
    return fill(tables, wave, samples, first, frames, out);
}
