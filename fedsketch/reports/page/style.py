"""The page's style sheet, for screens and for paper."""

STYLE = """
:root { --ink: #1b2733; --soft: #566573; --rule: #dde3e9; --blue: #1f6398; --orange: #c2571a; --red: #a61b1b }
* { box-sizing: border-box; print-color-adjust: exact; -webkit-print-color-adjust: exact }
body { max-width: 940px; margin: 0 auto; padding: 40px 24px; color: var(--ink); background: #fff;
  font: 15px/1.5 system-ui, "Segoe UI", Roboto, Helvetica, Arial, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 28px; line-height: 1.2 }
h2 { margin: 40px 0 10px; padding-bottom: 6px; border-bottom: 2px solid var(--ink); font-size: 19px }
h3 { margin: 0; font-size: 14px }
h2, h3, h2 + p { break-after: avoid }
p, ul { margin: 8px 0 }
ul { padding-left: 20px }
.soft, figcaption p, footer { color: var(--soft) }
.small, figcaption p, footer { font-size: 13px }
footer { margin-top: 40px }
.guarantee { margin: 24px 0 12px; padding: 16px 20px; border-left: 5px solid var(--blue); background: #eef4f9 }
.guarantee h2 { margin: 0; padding: 0; border: 0; font-size: 20px }
.guarantee.absent { border-color: var(--red); background: #fcefef }
.absent h2, td.absent { color: var(--red) }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 7px 16px 7px 0; border-bottom: 1px solid var(--rule); text-align: left; overflow-wrap: break-word }
th { color: var(--soft); font-size: 12px; font-weight: 600; letter-spacing: .04em; text-transform: uppercase }
td.name { min-width: 11em; overflow-wrap: anywhere }
.figure { text-align: right; white-space: nowrap }
.strong { font-weight: 650 }
tr, figure, .card, .guarantee { break-inside: avoid }
.charts { display: grid; grid-template-columns: 1fr 1fr; gap: 20px 32px; margin-top: 24px }
figure { margin: 0 }
figcaption p { margin: 0 0 6px }
.cards { display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); gap: 12px; margin-top: 14px }
.card { padding: 10px 12px; border: 1px solid var(--rule); border-radius: 6px; font-size: 12px }
.card p { margin: 0 0 4px }
.bars { display: grid; grid-template-columns: minmax(0, 5fr) minmax(0, 4fr) 3.6em; gap: 1px 6px; align-items: center;
  margin: 4px 0; font-variant-numeric: tabular-nums }
.bars .label { overflow: hidden; max-height: 4.8em; padding: 2px 0; line-height: 1.2; box-sizing: content-box }
svg { display: block; width: 100% }
svg.plot { overflow: visible }
svg.bar { height: 11px; background: #f0f3f6 }
svg.importance { height: 3px; margin: 2px 0 8px; background: var(--rule) }
rect, circle { fill: var(--blue) }
rect.negative { fill: var(--orange) }
.importance rect { fill: var(--ink) }
text { fill: var(--soft); font-size: 11px }
line { stroke: var(--rule) }
polyline { fill: none; stroke: var(--blue); stroke-width: 2; stroke-linejoin: round }
polyline.guide { stroke: var(--soft); stroke-width: 1; stroke-dasharray: 4 4 }
dl { columns: 3; column-gap: 28px; margin: 0; font-size: 13px }
dl div { display: flex; justify-content: space-between; gap: 12px; padding: 3px 0; break-inside: avoid;
  border-bottom: 1px solid var(--rule) }
dt { color: var(--soft) }
dd { margin: 0; text-align: right }
@media screen and (max-width: 680px) {
  .charts, .cards { grid-template-columns: minmax(0, 1fr) }
  dl { columns: 1 }
  .meaning { display: none }
}
@page { margin: 16mm }
@media print {
  body { padding: 0 2px; font-size: 12px }
  h2 { margin-top: 24px }
  table { break-inside: avoid }
  .small, .card { font-size: 10.5px }
}
"""
