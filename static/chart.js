// Draws the series of llmflow/console/ui/charts.py as stacked bars, in the theme's colours.
(() => {
  const data = JSON.parse(document.getElementById("chart-data").textContent);
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
  const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
  const exact = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
  let chart;

  function draw() {
    chart?.destroy();
    Chart.defaults.color = colour("muted");
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    const datasets = data.series.map((series, place) => ({
      label: series.name,
      data: series.values,
      backgroundColor: colour(`series-${place + 1}`),
      maxBarThickness: 36,
    }));
    chart = new Chart("chart", {
      type: "bar",
      data: { labels: data.labels, datasets },
      options: {
        animation: false,
        maintainAspectRatio: false,
        interaction: { mode: "index", intersect: false },
        scales: {
          x: { stacked: true, grid: { display: false }, ticks: { maxRotation: 0, autoSkipPadding: 28 } },
          y: {
            stacked: true,
            border: { display: false },
            grid: { color: colour("line") },
            ticks: { maxTicksLimit: 6, callback: (value) => short.format(value) },
          },
        },
        plugins: {
          legend: { position: "bottom", labels: { usePointStyle: true, boxWidth: 7, boxHeight: 7, padding: 16 } },
          tooltip: { callbacks: { label: (item) => ` ${item.dataset.label}: ${exact.format(item.raw)}` } },
        },
      },
    });
  }

  document.addEventListener("themechange", draw);
  document.fonts.ready.then(draw);
})();
