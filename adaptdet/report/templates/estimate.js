// Estimates precision and recall from the review's answers, with 90% credible intervals.

// Beta priors on the fraction of each stratum's boxes that are people. Each weighs about as much as one answer.
const STRATUM_PRIORS = { sure: [1.0, 0.25], unsure: [0.6, 0.4], unreported: [0.35, 0.65] };
const POSTERIOR_SAMPLE_COUNT = 4000;

// Returns a seeded function that samples Gamma(shape, 1), by Marsaglia and Tsang's method.
function createGammaSampler() {
  let seed = 1;
  function sampleUniform() {
    seed = (seed * 16807) % 2147483647;
    return seed / 2147483647;
  }
  const sampleNormal = () => Math.sqrt(-2 * Math.log(sampleUniform())) * Math.cos(2 * Math.PI * sampleUniform());
  return function sampleGamma(shape) {
    if (shape < 1) return sampleGamma(shape + 1) * sampleUniform() ** (1 / shape);
    const d = shape - 1 / 3;
    for (;;) {
      const x = sampleNormal();
      const v = (1 + x / Math.sqrt(9 * d)) ** 3;
      if (v > 0 && Math.log(sampleUniform()) < (x * x) / 2 + d - d * v + d * Math.log(v)) return d * v;
    }
  };
}

// Returns the 5th, 50th and 95th percentiles of the samples, in percent.
function summariseSamples(samples) {
  samples.sort((a, b) => a - b);
  const getQuantile = (fraction) => 100 * samples[Math.floor(fraction * samples.length)];
  return {
    low: Math.floor(getQuantile(0.05)),
    middle: Math.round(getQuantile(0.5)),
    high: Math.min(Math.ceil(getQuantile(0.95)), 100),
  };
}

// population: the number of boxes in each stratum.
// answerCounts: for each stratum, { yes, no }.
// frameCounts: over the full frames that were checked, { reported, missed }: the boxes that the model reported there,
//   and the marked people who are in no stratum.
function estimateAccuracy(population, answerCounts, frameCounts) {
  const sampleGamma = createGammaSampler();
  function samplePeopleCount(stratum) {
    const { yes, no } = answerCounts[stratum];
    const positiveWeight = sampleGamma(yes + STRATUM_PRIORS[stratum][0]);
    const negativeWeight = sampleGamma(no + STRATUM_PRIORS[stratum][1]);
    return yes + ((population[stratum] - yes - no) * positiveWeight) / (positiveWeight + negativeWeight);
  }
  const reportedCount = population.sure + population.unsure;
  const precisions = [];
  const recalls = [];
  for (let index = 0; index < POSTERIOR_SAMPLE_COUNT; index++) {
    const truePositives = samplePeopleCount("sure") + samplePeopleCount("unsure");
    const unsampledMisses = (reportedCount * sampleGamma(frameCounts.missed + 0.25)) / (frameCounts.reported + 3);
    precisions.push(truePositives / Math.max(reportedCount, 1));
    recalls.push(truePositives / Math.max(truePositives + samplePeopleCount("unreported") + unsampledMisses, 1e-9));
  }
  return { precision: summariseSamples(precisions), recall: summariseSamples(recalls) };
}

function computeIou(a, b) {
  const computeOverlap = (axis) => Math.max(Math.min(a[axis + 2], b[axis + 2]) - Math.max(a[axis], b[axis]), 0);
  const computeArea = (box) => (box[2] - box[0]) * (box[3] - box[1]);
  const intersection = computeOverlap(0) * computeOverlap(1);
  return intersection / (computeArea(a) + computeArea(b) - intersection || 1);
}

// answers: for each of review.questions, true, false, or any other value for no answer.
// marks: for each of review.frames, the boxes of the missed people, or null if the frame has not been checked.
function estimateFrom(review, answers, marks) {
  const answerCounts = { sure: { yes: 0, no: 0 }, unsure: { yes: 0, no: 0 }, unreported: { yes: 0, no: 0 } };
  review.questions.forEach(({ stratum }, index) => {
    if (typeof answers[index] === "boolean") answerCounts[stratum][answers[index] ? "yes" : "no"]++;
  });
  const frameCounts = { reported: 0, missed: 0 };
  review.frames.forEach((frame, index) => {
    if (!marks[index]) return;
    const isInNoStratum = (mark) => frame.unreported.every((box) => computeIou(box, mark) < 0.4);
    frameCounts.reported += frame.reported.length;
    frameCounts.missed += marks[index].filter(isInNoStratum).length;
  });
  return estimateAccuracy(review.population, answerCounts, frameCounts);
}
