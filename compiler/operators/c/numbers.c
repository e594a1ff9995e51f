/* Arithmetic that the special functions share: an extended range, complex numbers, and angles in half turns. */

static const double pi = 3.14159265358979323846;

/* A series ends at a term that is this much smaller than its sum. */
static const double negligible = 1e-17;

/* The number mantissa * 2^exponent. A function is computed in this form and rounded once, so it overflows or underflows
   only if its value does. The exponent is whole. */
typedef struct {
    double mantissa, exponent;
} Wide;

/* The mantissa is kept within 2^-256 and 2^256, unless it is 0, infinite or NaN. */
static Wide wide(double mantissa, double exponent) {
    double size = fabs(mantissa);
    int shift = 0;
    if (size < 0x1p-256 || (size > 0x1p256 && size < INFINITY)) mantissa = frexp(mantissa, &shift);
    return (Wide){mantissa, exponent + shift};
}

static double to_double(Wide a) {
    if (a.exponent == 0) return a.mantissa;
    return isnan(a.exponent) ? NAN : ldexp(a.mantissa, (int)fmax(fmin(a.exponent, 2000), -2000));
}

static Wide wide_product(Wide a, Wide b) { return wide(a.mantissa * b.mantissa, a.exponent + b.exponent); }

static Wide wide_reciprocal(Wide a) { return wide(1 / a.mantissa, -a.exponent); }

/* A factor of 0 gives 0, even if `a` is infinite. */
static Wide wide_multiple(double factor, Wide a) { return factor == 0 ? wide(0, 0) : wide_product(wide(factor, 0), a); }

static Wide wide_sum(Wide a, Wide b) {
    if (!isfinite(a.mantissa + b.mantissa)) return wide(a.mantissa + b.mantissa, 0);
    if (a.mantissa == 0 || b.mantissa == 0) return a.mantissa == 0 ? b : a;
    double gap = a.exponent - b.exponent;
    if (!(fabs(gap) < 600)) return gap > 0 ? a : b;
    return wide(ldexp(a.mantissa, (int)gap) + b.mantissa, b.exponent);
}

static Wide wide_squared(double value, int times) {
    Wide result = wide(value, 0);
    for (; times > 0; times--) result = wide_product(result, result);
    return result;
}

static Wide wide_exp(double x) {
    int halvings = 0;
    for (; fabs(x) > 700 && isfinite(x); halvings++) x /= 2;
    return wide_squared(exp(x), halvings);
}

/* For a finite x that is not 0. A negative x needs a whole power. */
static Wide wide_power(double x, double power) {
    if (fabs(power) < 30 && x > 1e-9 && x < 1e9) return wide(pow(x, power), 0);
    int bits, halvings = 0;
    double sign = x < 0 && fmod(power, 2) != 0 ? -1 : 1;
    frexp(x, &bits);
    double longest = 1000 / (bits == 0 || bits == 1 ? fabs(log2(fabs(x))) + 1e-20 : fabs((double)bits) + 1);
    for (; fabs(power) > longest && isfinite(power); halvings++) power /= 2;
    return wide_multiple(sign, wide_squared(pow(fabs(x), power), halvings));
}

/* `a` with the exponent that it shares with `other`: that of the larger one. */
static Wide aligned(Wide a, Wide other) {
    if (a.mantissa == 0 || other.mantissa == 0) return a.mantissa == 0 ? (Wide){0, other.exponent} : a;
    double exponent = fmax(a.exponent, other.exponent);
    return (Wide){to_double((Wide){a.mantissa, a.exponent - exponent}), exponent};
}

/* An argument that comes as a mantissa and an exponent. It is 0 or infinite if no normal double holds it. */
static double within_range(double mantissa, double exponent) {
    if (exponent == 0) return mantissa;
    double value = to_double(wide(mantissa * exp2(exponent - floor(exponent)), floor(exponent)));
    return fabs(value) < 0x1p-1022 ? 0 : value;
}

static int is_beyond_range(double mantissa, double exponent) {
    double value = within_range(mantissa, exponent);
    return value != mantissa && !isnormal(value);
}

/* At an argument beyond the range, a function is known only if it has a limit there that is neither 0 nor infinite. */
static Wide unless_rounded(Wide value, int is_rounded) {
    return is_rounded && !isnormal(value.mantissa) ? wide(NAN, 0) : value;
}

static double hypot3(double x, double y, double z) { return hypot(hypot(x, y), z); }

static int is_whole(double x) { return isfinite(x) && x == floor(x); }

/* (-1)^n */
static double alternating(double n) { return n / 2 == floor(n / 2) ? 1 : -1; }

/* sin(pi x), which is exactly 0 at a whole x. */
static double sin_pi(double x) {
    double whole = round(x);
    return alternating(whole) * sin(pi * (x - whole));
}

/* cos(pi x), which is exactly 0 halfway between whole numbers. */
static double cos_pi(double x) {
    double whole = round(x);
    return alternating(whole) * sin(pi * (0.5 - fabs(x - whole)));
}

/* The coefficients start from the highest power. */
static double polynomial(const double *coefficients, int count, double x) {
    /* The even and the odd powers are taken apart, which halves the wait for the result. */
    double square = fabs(x) < 1e-100 ? 0 : x * x, odd = 0, even = count % 2 ? coefficients[0] : 0;
    for (int k = count % 2; k < count; k += 2)
        odd = odd * square + coefficients[k], even = even * square + coefficients[k + 1];
    return odd * x + even;
}

#define POLYNOMIAL(table, x) polynomial(table, (int)(sizeof table / sizeof *table), x)

/* C99's own complex type is optional, and its division is slow. */
typedef struct {
    double re, im;
} Complex;

static Complex complex_product(Complex a, Complex b) {
    return (Complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

/* For a denominator whose square is within range. */
static Complex complex_ratio(double numerator, Complex a) {
    double factor = numerator / (a.re * a.re + a.im * a.im);
    return (Complex){factor * a.re, -factor * a.im};
}

/* p a + q b */
static Complex complex_combination(double p, Complex a, double q, Complex b) {
    return (Complex){p * a.re + q * b.re, p * a.im + q * b.im};
}

/* exp(i angle) */
static Complex rotation(double angle) { return (Complex){cos(angle), sin(angle)}; }
