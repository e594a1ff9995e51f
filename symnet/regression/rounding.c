/* Reads trained exponents and weights out as simple numbers, where the data allow. It follows trainer.c.

   Each is tried in turn, as in Optimal Brain Surgeon: the inverse of J'J predicts what fixing one number costs, and
   how the others make up for it. A number is fixed if the nats saved outweigh `evidence` times the rise of the
   logarithm of the error. */

typedef struct { int index; double value, saving, loss, rank; } Rounding;

static void invert(Trainer *t, double *inverse) {
    const int size = t->size;
    double *factor = t->workspace + size * size;
    for (double ridge = 1e-13;; ridge *= 1e3) {
        memcpy(factor, t->workspace, sizeof(double) * size * size);
        for (int k = 0; k < size; k++) factor[k * size + k] = factor[k * size + k] * (1 + ridge) + 1e-100;
        if (lm_factor(factor, size) || ridge > 1) break;
    }
    for (int k = 0; k < size; k++) {
        for (int j = 0; j < size; j++) inverse[k * size + j] = j == k;
        lm_substitute(factor, size, inverse + k * size);
    }
}

INLINE void consider(Rounding *best, int index, double from, double to, double saving, double stiffness, double evidence) {
    const double rise = (to - from) * (to - from) * stiffness;
    if (!(rise < 1e3) || evidence * rise > (2 + rise) * saving) return;
    const double loss = evidence / 2 * log1p(rise);
    /* Near values go first: fixing them sharpens the rest. */
    const double rank = loss - saving + 8 * fmin(fabs(to - from), 1.5);
    if (loss < saving && rank < best->rank) *best = (Rounding){index, to, saving, loss, rank};
}

static Rounding choose(Trainer *t, const double *inverse, const char *refused, double cost, double evidence) {
    Rounding best = {-1, .rank = INFINITY};
    for (int k = 0; k < t->size; k++) {
        const Parameter *p = t->parameter + k;
        Term *term = t->net.term + p->term;
        if (!*p->free || !(inverse[k * t->size + k] > 0)) continue;
        const double x = *p->value, stiffness = 1 / (inverse[k * t->size + k] * cost);
        const char *no = refused + 2 * (p->factor < 0 ? MOST_FACTORS + p->term : p->factor);
        if (p->factor >= 0) {
            const Factor *f = t->net.factor + p->factor;
            const int mixed = !sign_of(t, f->source);
            const double mention = node_of(t, f->source) ? REAL : t->table->column_cost;
            for (int j = 0; j < sizeof POWERS / sizeof *POWERS; j++) {
                const double value = POWERS[j][0];
                if (no[value != 0] || (fabs(value - x) > 0.6 + 0.3 * fabs(x) && (value || fabs(x) > 2))) continue;
                double saving = REAL_POWER - POWERS[j][1] + (value ? 0 : mention);
                if (node_of(t, f->source) && (fabs(value) == 0.5 || fabs(value) == 1 || fabs(value) == 2)) saving += UNUSUAL_POWER;
                if (mixed && fabs(fmod(value, 2)) == f->odd) saving += ABSOLUTE_VALUE;
                consider(&best, k, x, value, saving, stiffness, evidence);
            }
            continue;
        }
        int others = 0, settled = 1;
        double saving = REAL + TERM;
        for (int j = t->net.node[term->node].first; j < t->net.node[term->node].end; j++) others += j != p->term && t->net.term[j].scale;
        FACTORS(term) settled &= !f->free, saving += f->power && !f->free ? t->table->column_cost + 1 : 0;
        if (others && !no[0]) consider(&best, k, x, 0, saving, stiffness, evidence);
        if (!settled || no[1]) continue;
        const double weight = fabs(weight_of(t, term));
        for (int j = 0; j < sizeof WEIGHTS / sizeof *WEIGHTS; j++)
            if (fabs(WEIGHTS[j][0] / weight - 1) < 0.4)
                consider(&best, k, x, x * WEIGHTS[j][0] / weight, REAL - WEIGHTS[j][1], stiffness, evidence);
    }
    return best;
}

static double round_numbers(Trainer *t, double cost, double evidence) {
    double inverse[MOST_PARAMETERS * MOST_PARAMETERS], column[MOST_PARAMETERS], before[MOST_PARAMETERS];
    /* For each exponent and weight, whether rounding it to 0, and to something else, has failed. */
    char refused[2 * (MOST_FACTORS + MOST_TERMS)] = {0};
    const double floor = t->table->floor;
    invert(t, inverse);
    for (int failures = 0; failures < 6;) {
        const Rounding rounding = choose(t, inverse, refused, cost + floor, evidence);
        const int k = rounding.index, size = t->size;
        if (k < 0) break;
        const Network saved = t->net;
        const Parameter p = t->parameter[k];
        const double shift = (rounding.value - *p.value) / inverse[k * size + k];
        for (int j = 0; j < size; j++) {
            before[j] = *t->parameter[j].value, column[j] = inverse[k * size + j];
            if (*t->parameter[j].free) *t->parameter[j].value += shift * column[j];
        }
        *p.value = before[k] = rounding.value, *p.free = 0;
        const int pruned = p.factor < 0 && !rounding.value;
        if (pruned) FACTORS(t->net.term + p.term) f->free = 0;
        double after = forward(t, t->residuals, 0);
        if (!pruned && evidence / 2 * log((after + floor) / (cost + floor)) < fmin(rounding.loss + 0.3, rounding.saving)) {
            for (int i = 0; i < size; i++)
                for (int j = 0; j < size; j++) inverse[i * size + j] -= column[i] * column[j] / column[k];
            cost = after;
            continue;
        }
        /* The prediction was poor. Train again, from it or from where the others were. */
        if (!(after < 4 * cost)) {
            for (int j = 0; j < size; j++) column[j] = *t->parameter[j].value, *t->parameter[j].value = before[j];
            if (after < forward(t, t->residuals, 0))
                for (int j = 0; j < size; j++) *t->parameter[j].value = column[j];
        }
        after = descend(t, 0, 10, 0.2 / evidence);
        if (evidence / 2 * log((after + floor) / (cost + floor)) < rounding.saving) {
            cost = after;
        } else {
            t->net = saved;
            refused[2 * (p.factor < 0 ? MOST_FACTORS + p.term : p.factor) + (rounding.value != 0)] = 1;
            failures++;
            forward(t, t->residuals, 1);
            cost = descend(t, 0, 0, 1);
        }
        if (!isfinite(cost)) return cost;
        invert(t, inverse);
    }
    return descend(t, 0, 12, 0.01 / evidence);
}

/* Trains `count` networks, and rounds them if `evidence` is positive. `jobs` has each one's offset in `in`, and the
   modes to add to its inner and outermost terms. `results` gets each one's cost and number of parameters. */
int train(const Table *table, Operators *operators, const double *in, const long *jobs, long count, long steps,
          double evidence, double *out, double *results) {
    Trainer trainer = {table, operators, table->rows * sizeof(double) / BYTES}, *t = &trainer;
    const size_t arrays = (5 * MOST_NODES + MOST_TERMS + 1) * table->rows;
    double *block = malloc(BYTES + sizeof(double) * (arrays + LM_WORKSPACE(MOST_PARAMETERS, table->rows)));
    if (!block) return 0;
    if (operators) operators->has_raised = 0;
    t->residuals = (double *)(((size_t)block + BYTES) / BYTES * BYTES), t->workspace = t->residuals + arrays;
    for (; count--; jobs += 3, out += RECORD, results += 2) {
        results[0] = INFINITY;
        if ((results[1] = load(t, in + jobs[0], jobs[1], jobs[2], (V *)(t->residuals + table->rows))) < 0) continue;
        int fresh = 0;
        for (int k = 0; k < t->net.terms; k++) fresh |= t->net.term[k].mode & TYPICAL;
        if (fresh) {
            /* A relative error cannot be descended through a change of sign, so both signs are tried. */
            double cost = forward(t, t->residuals, 0), flipped;
            TERMS(t->net.node + t->net.nodes - 1) {
                if (!(term->mode & TYPICAL)) continue;
                term->scale *= -1;
                if ((flipped = forward(t, t->residuals, 0)) < cost) cost = flipped;
                else term->scale *= -1;
            }
            if (!isfinite(cost)) continue;
            /* A new part finds its size before its exponents may leave where the move put them. */
            descend(t, t->net.nodes, 2, 1e-2);
            if (t->net.nodes > 1) descend(t, t->net.nodes - 1, 4, 1e-2);
        }
        double cost = descend(t, 0, steps, evidence > 0 ? 0.01 / evidence : evidence < 0 ? -evidence : 3e-3);
        if (evidence > 0 && isfinite(cost)) cost = round_numbers(t, cost, evidence);
        if (!isfinite(cost)) continue;
        results[0] = forward(t, t->residuals, 0);
        store(t, out);
    }
    free(block);
    return 1;
}
