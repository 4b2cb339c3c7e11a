// The lowest contrast of any text on the page, as WCAG defines it.
() => {
  const parts = (colour) => colour.match(/[\d.]+/g).map(Number);
  const behind = (element) => {
    const [r, g, b, alpha = 1] = parts(getComputedStyle(element).backgroundColor);
    return alpha === 1 ? [r, g, b] : behind(element.parentElement).map((under, at) => under + alpha * ([r, g, b][at] - under));
  };
  const light = (rgb) => 0.05 + [0.2126, 0.7152, 0.0722].reduce((sum, share, at) => sum + share * ((rgb[at] / 255 + 0.055) / 1.055) ** 2.4, 0);
  return Math.min(...[...document.querySelectorAll("p, td, li, #log *, .chart text")].map((element) => {
    const style = getComputedStyle(element), ink = light(parts(element.ownerSVGElement ? style.fill : style.color));
    const paper = light(element.ownerSVGElement ? parts(getComputedStyle(element.ownerSVGElement.querySelector(".paper")).fill) : behind(element));
    return Math.max(ink / paper, paper / ink);
  }));
}
