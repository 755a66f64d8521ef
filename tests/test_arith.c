/* Conversions and our own functions, against their definitions and against libm in fp64. */
#include "base/random.h"
#include "kernels/fingerprint.h"
#include "kernels/plan.h"
#include "kernels/precise.h"
#include "tests/suites.h"

static float widen(int bits, dc_dtype dtype)
{
    return dtype == DC_FP16 ? dc_from_fp16((uint16_t)bits) : dc_from_bf16((uint16_t)bits);
}

START_TEST(fp16_values_follow_the_standard)
{
    for (int bits = 0; bits < 0x7c00; bits++) {
        int exponent = bits >> 10, fraction = bits & 1023;
        double want = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
        if (widen(bits, DC_FP16) != want || widen(bits | 0x8000, DC_FP16) != -want)
            ck_abort_msg("0x%04x", bits);
    }
    ck_assert(isinf(dc_round(65520.0f, DC_FP16)));
    ck_assert(dc_round(nextafterf(65520.0f, 0), DC_FP16) == 65504.0f);
}
END_TEST

START_TEST(every_midpoint_rounds_to_even)
{
    dc_dtype dtype = _i ? DC_FP16 : DC_BF16;
    for (int bits = 0; isfinite(widen(bits + 1, dtype)); bits++) {
        float low = widen(bits, dtype), high = widen(bits + 1, dtype),
              middle = low + (high - low) / 2;
        bool right = dc_round(low, dtype) == low && dc_round(nextafterf(middle, 0), dtype) == low &&
                     dc_round(nextafterf(middle, INFINITY), dtype) == high &&
                     dc_round(-middle, dtype) == (bits % 2 ? -high : -low);
        if (!right) ck_abort_msg("%s, between %a and %a", dc_dtype_names[dtype], low, high);
    }
}
END_TEST

START_TEST(nans_have_one_pattern_and_zeros_keep_their_sign)
{
    static const uint32_t nans[] = { 0x7f800001, 0xffc00000, 0x7fffffff, 0xff800100 };
    for (int i = 0; i < DC_COUNT(nans); i++)
        ck_assert_uint_eq(dc_bits(dc_round(dc_from_bits(nans[i]), _i)), DC_NAN_BITS);
    ck_assert_uint_eq(dc_bits(dc_round(-0.0f, _i)), 0x80000000);
}
END_TEST

static double ulps_off(float got, double want)
{
    return fabs(got - want) / (nextafterf((float)want, INFINITY) - (float)want);
}

START_TEST(exp_and_log_are_as_close_as_they_claim)
{
    double worst_exp = 0, worst_log = 0;
    for (int i = 0; i <= 1000000; i++) {
        float x = -87.0f + 175.0f * (float)i / 1e6f, y = (float)exp(i * 2e-5);
        worst_exp = fmax(worst_exp, ulps_off(dc_exp(x), exp((double)x)));
        worst_log = fmax(worst_log, ulps_off(dc_log(y), log((double)y)));
    }
    ck_assert_double_le(worst_exp, 1);
    ck_assert_double_le(worst_log, 2);
    ck_assert(dc_exp(0) == 1 && dc_exp(-INFINITY) == 0 && isinf(dc_exp(100)) && isnan(dc_exp(NAN)));
}
END_TEST

START_TEST(table_functions_match_libm)
{
    double worst = 0;
    for (int i = 0; i < 20000; i++) {
        double angle = i * i * 0.0037, exponent = i / 20000.0, sine, cosine;
        dc_precise_sincos(&sine, &cosine, angle);
        worst = fmax(worst, fmax(fabs(sine - sin(angle)), fabs(cosine - cos(angle))));
        worst = fmax(worst, fabs(dc_precise_pow(5e5, exponent) / pow(5e5, exponent) - 1));
    }
    ck_assert_double_le(worst, 1e-14);
}
END_TEST

START_TEST(the_generator_is_splitmix64)
{
    dc_random random = { 0 };
    ck_assert_uint_eq(dc_random_next(&random), 0xe220a8397b1dcdafU);
    ck_assert_uint_eq(dc_random_next(&random), 0x6e789e6aa1b965f4U);
}
END_TEST

START_TEST(fingerprints_see_order_and_sign)
{
    static const float rows[][3] = {
        { 1, 2, 0 }, { 2, 1, 0 }, { -1, -2, 0 }, { 1, 2, -0.0f }, { 1, 0, 2 }
    };
    for (int i = 0; i < DC_COUNT(rows); i++)
        for (int j = 0; j < i; j++)
            ck_assert_uint_ne(dc_fingerprint(rows[i], 3), dc_fingerprint(rows[j], 3));
}
END_TEST

START_TEST(plans_are_the_same_exactly_when_the_sums_are)
{
    dc_numerics tuned = { ~0U, DC_BF16 }, invariant = { 0, DC_BF16 };
    dc_plan alone = dc_plan_matmul(invariant, 1, 700),
            crowded = dc_plan_matmul(invariant, 999, 700);
    ck_assert(dc_plan_same(&alone, &crowded));
    alone = dc_plan_matmul(tuned, 3, 700);
    crowded = dc_plan_matmul(tuned, 4, 700);
    ck_assert(!dc_plan_same(&alone, &crowded));

    /* Splits of 16 and of 128 are one and the same pass over 16 keys, but not over 17. */
    for (int position = 15; position <= 16; position++) {
        alone = dc_plan_for_row(dc_plan_attention(tuned, 1, 1, 17), 0, position);
        crowded = dc_plan_for_row(dc_plan_attention(tuned, 30, 2, 17), 5, position);
        ck_assert_int_eq(dc_plan_same(&alone, &crowded), position == 15);
    }

    /* A decoding row's sums are those of the chunks that built its state, too. */
    dc_scan_history whole = { 0, true }, second = { 64, true, dc_scan_chunks_until(whole, 64) },
                    uneven = { 60, true, dc_scan_chunks_until(whole, 60) };
    const dc_scan_history prefills[] = { whole, second, uneven };
    for (int i = 0; i < 2 * DC_COUNT(prefills); i++) {
        dc_plan scan = dc_plan_scan(i % 2 ? tuned : invariant, 1);
        dc_scan_history after_whole = { 70, false, dc_scan_chunks_until(whole, 70) },
                        after = { 70, false, dc_scan_chunks_until(prefills[i / 2], 70) };
        for (int position = 69; position <= 70; position++) {
            alone = dc_plan_for_scan_row(scan, position < 70 ? whole : after_whole, position);
            crowded = dc_plan_for_scan_row(scan, position < 70 ? prefills[i / 2] : after, position);
            ck_assert_int_eq(dc_plan_same(&alone, &crowded), i != 5);
        }
    }

    /* A row's place in the message matters to a ring of three ranks, but not of two. */
    for (int ranks = 2; ranks <= 3; ranks++) {
        dc_plan first = { .ranks = ranks, .width = 8, .rows = 6, .row = 0 }, last = first;
        last.row = 5;
        ck_assert_int_eq(dc_plan_same(&first, &last), ranks == 2);
    }
}
END_TEST

void arith_suite(TCase *tests)
{
    ADD(fp16_values_follow_the_standard);
    ADD_LOOP(every_midpoint_rounds_to_even, 2);
    ADD_LOOP(nans_have_one_pattern_and_zeros_keep_their_sign, 3);
    ADD(exp_and_log_are_as_close_as_they_claim);
    ADD(table_functions_match_libm);
    ADD(the_generator_is_splitmix64);
    ADD(fingerprints_see_order_and_sign);
    ADD(plans_are_the_same_exactly_when_the_sums_are);
}
