"""`symnet.fit`. In the order in which a fit uses them, the files are:

- the call: `api`, `reading`, `formula`, `samples`, `measurement_errors`, `parameters`;
- several data sets, long tables and dosing tables: `experiments`, `doses`, `joining`;
- the model and its loss: `model`, `graph_model`, `structure`, `problems`, `noise_model`, `penalties`,
  `orthogonal_distance`;
- finding the minimum: `estimation`, `strategy`, `minimizer`, `batched`, `starting_values`, `global_search`,
  `convergence`, `progress`;
- the same for differential equations: `ode_model`, `ode_descent`, `ode_starts`;
- fits by group: `groups`, `group_fits`;
- what the user gets: `results`, `group_results`, `goodness`, `confidence`, `prediction`, `components`, `plots`,
  `comparison`.
"""
