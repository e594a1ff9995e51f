/* The incomplete gamma functions, and the exponential and trigonometric integrals. The equations' numbers are those of
   the DLMF, dlmf.nist.gov. */

static const double euler_gamma = 0.57721566490153286061;

/* Near x = a, the series and the continued fraction take some sqrt(a) terms. Past this many they give NaN. */
static const double most_terms = 1e6;

/* gamma(a, x) exp(x) / x^a, by its series (8.5.1), for a above 0 and |x| below a or 1. */
static Wide gamma_series(double a, double x) {
    double term = 1, sum = 0, k = 1;
    for (; fabs(term) > negligible / 4 && k < most_terms; k++) sum += term *= x / (a + k);
    return wide_product(wide(k < most_terms ? 1 + sum : NAN, 0), wide_reciprocal(wide(a, 0)));
}

/* Gamma(a, x) exp(x) / x^a, by the even part of Legendre's continued fraction (8.9.2). Steed's method adds up the
   differences of its convergents. */
static Wide gamma_fraction(double a, double x) {
    double first = (x - a) + 1, ratio = 1 / first, change = 1, sum = 0, k = 1;
    for (; fabs(change) > negligible / 4 && k != a && k < most_terms; k++) {
        double weight = k * ((k - a) * ratio);
        ratio = 1 / (first + 2 * k - weight);
        sum += change *= weight * ratio;
    }
    return wide_product(wide(k < most_terms ? 1 + sum : NAN, 0), wide_reciprocal(wide(first, 0)));
}

/* Gamma(a, x) / x^a, for x below 1 and a from -20 to 1/2. At an order mu within 1/2 of 0, the poles of Gamma(mu) and of
   the first term of the series (8.7.3) are cancelled by hand. The recurrence (8.8.2) then leads down to a. */
static double gamma_near_zero(double a, double x) {
    double steps = fmax(ceil(-a - 0.5), 0), mu = a + steps;
    double logarithm = log(x), angle = -mu * logarithm, power = pow(x, -mu);
    double odd = POLYNOMIAL(reciprocal_gamma_odd, mu * mu);
    /* (1/Gamma(1 + mu) - 1)/mu, in which the even part's constant term, 1, drops out. */
    int count = (int)(sizeof reciprocal_gamma_even / sizeof(double)) - 1;
    double excess = odd + mu * polynomial(reciprocal_gamma_even, count, mu * mu), term = 1, sum = 0;
    for (double k = 1; fabs(term) > negligible; k++) sum += (term *= -x / k) / (mu + k);
    double poles = fabs(angle) < negligible ? -logarithm : (fabs(angle) < 1 ? expm1(angle) : power - 1) / mu;
    double result = poles - power * excess / (1 + mu * excess) - sum, decay = exp(-x);
    for (double k = 1; k <= steps; k++) result = (decay - x * result) / (k - mu);
    return result;
}

/* Gamma(a, x) / x^a, for a finite a and a finite x that is not 0. A negative x needs a whole a above 0. */
static Wide scaled_uppergamma(double a, double x) {
    if (a < -20 || fabs(x) >= fmax(a, 1)) return wide_product(gamma_fraction(a, x), wide_exp(-x));
    if (a <= 0.5) return wide(gamma_near_zero(a, x), 0);
    Wide lower = wide_product(gamma_series(a, x), wide_exp(-x));
    return wide_sum(wide_product(wide_gamma(a), wide_power(x, -a)), wide_multiple(-1, lower));
}

/* Whether the incomplete gamma functions have a real value. */
static int is_off_the_cut(double a, double x) { return isfinite(a) && (x >= 0 || (x < 0 && is_whole(a) && a > 0)); }

static Wide wide_uppergamma(double a, double x) {
    if (!is_off_the_cut(a, x)) return wide(NAN, 0);
    if (x == 0) return a > 0 ? wide_gamma(a) : wide(INFINITY, 0);
    if (isinf(x)) return wide(x > 0 ? 0 : -alternating(a) * INFINITY, 0);
    if (a <= 0.5 || fabs(x) >= fmax(a, 1)) return wide_product(scaled_uppergamma(a, x), wide_power(x, a));
    Wide lower = wide_product(gamma_series(a, x), wide_product(wide_power(x, a), wide_exp(-x)));
    return wide_sum(wide_gamma(a), wide_multiple(-1, lower));
}

static Wide wide_lowergamma(double a, double x) {
    if (!is_off_the_cut(a, x)) return wide(NAN, 0);
    /* At 0, SymPy's is 0 for every a. */
    if (x == 0 || (a <= 0 && is_whole(a))) return wide(x == 0 ? 0 : INFINITY, 0);
    if (a < 0 || fabs(x) >= fmax(a, 1)) return wide_sum(wide_gamma(a), wide_multiple(-1, wide_uppergamma(a, x)));
    return wide_product(gamma_series(a, x), wide_product(wide_power(x, a), wide_exp(-x)));
}

/* E(order, x) = Gamma(1 - order, x) / x^(1 - order) (8.19.1). */
static Wide wide_expint(double order, double x) {
    double a = 1 - order, lost = fabs(order) < 1 ? (1 - a) - order : 1 - (a + order);
    if (!is_off_the_cut(a, x) || (x < 0 && !is_whole(order))) return wide(NAN, 0);
    if (x == 0) return wide(order > 1 ? 1 / (order - 1) : INFINITY, 0);
    if (isinf(x)) return wide(x > 0 ? 0 : x, 0);
    /* What `a` lost to rounding, times the derivative of the logarithm by `a` where that is large. */
    double correction = lost != 0 && a > x && x > 0 && a < 1e9 ? lost * (log(a) - log(x)) : 0;
    return wide_multiple(1 + correction, scaled_uppergamma(a, x));
}

/* The sum of sign^floor(k/2) x^k / (k k!) over k = first, first + step, ... (6.6.1, 6.6.5, 6.6.6). */
static double integral_series(double x, int first, int step, double sign) {
    if (fabs(x) < 1e-20) return first == 1 ? x : 0;
    double term = first == 1 ? x : sign * x * x / 2, head = term / first, sum = 0;
    for (double k = first + step; fabs(term) > negligible * fabs(head + sum); k += step) {
        term *= step == 1 ? x / k : sign * x * x / (k * (k - 1));
        sum += term / k;
    }
    return head + sum;
}

/* From 42 on, the asymptotic series (6.12.2) is exact to rounding. */
static Wide wide_ei(double x) {
    if (x <= 0) return wide_multiple(-1, wide_expint(1, -x));
    if (!(x >= 42 && x < INFINITY)) return wide(x < 42 ? integral_series(x, 1, 1, 1) + euler_gamma + log(x) : x, 0);
    double term = 1, sum = 0;
    for (double k = 1; term > negligible && k < x; k++) sum += term *= k / x;
    return wide_product(wide_multiple(1 + sum, wide_reciprocal(wide(x, 0))), wide_exp(x));
}

/* Shi (`first` is 1) or Chi (2). Far out, each is half of Ei. */
static Wide hyperbolic_integral(double x, int first) {
    if (isnan(x) || (x < 0 && first == 2)) return wide(NAN, 0);
    if (fabs(x) >= 42) return wide_multiple(x < 0 ? -0.5 : 0.5, wide_ei(fabs(x)));
    return wide(integral_series(x, first, 2, 1) + (first == 2 ? euler_gamma + log(x) : 0), 0);
}

/* E1(ix) = -Ci(x) + i (Si(x) - pi/2) = (g - if) exp(-ix) (6.2.19, 6.2.20), for x above 2. */
static Complex imaginary_expint(double x) {
    if (x == INFINITY) return (Complex){0, 0};
    double inverse = 1 / x, t = x < 6 ? 6 * inverse - 2 : 12 * inverse - 1;
    double f = x < 6 ? POLYNOMIAL(auxiliary_f_near, t) : POLYNOMIAL(auxiliary_f_far, t);
    double g = x < 6 ? POLYNOMIAL(auxiliary_g_near, t) : POLYNOMIAL(auxiliary_g_far, t);
    return complex_product((Complex){x < 1e50 ? g * inverse * inverse : 0, -f * inverse}, rotation(-x));
}

static double sine_integral(double x) {
    return fabs(x) > 2 ? copysign(pi / 2 + imaginary_expint(fabs(x)).im, x) : integral_series(x, 1, 2, -1);
}

static double cosine_integral(double x) {
    if (!(x >= 0)) return NAN;
    return x > 2 ? -imaginary_expint(x).re : integral_series(x, 2, 2, -1) + euler_gamma + log(x);
}

static double sinh_integral(double x) { return to_double(hyperbolic_integral(x, 1)); }

static double cosh_integral(double x) { return to_double(hyperbolic_integral(x, 2)); }

static double exponential_integral(double x) { return to_double(wide_ei(x)); }

static double expint(double order, double x) { return to_double(wide_expint(order, x)); }

static double lowergamma(double a, double x) { return to_double(wide_lowergamma(a, x)); }

static double uppergamma(double a, double x) { return to_double(wide_uppergamma(a, x)); }
