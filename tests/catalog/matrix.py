import eqopt

OPTIMIZERS = {
    "Muon": eqopt.Muon(eqopt.schedules.WarmupCosine(0.05, 0, 100), weight_decay=0.1),
    "NorMuon": eqopt.NorMuon(0.05, orthogonalize=eqopt.PolarExpress(3)),
    "NorMuon-nanochat": eqopt.NorMuon(
        0.05,
        orthogonalize=eqopt.PolarExpress(3, equilibrate=True, renormalize=True),
        statistics="longer",
    ),
    "Scion": eqopt.Scion(0.02, orthogonalize=eqopt.ExactPolar()),
    "SOAP": eqopt.SOAP(0.02, weight_decay=0.1, precondition_every=2),
    "KLShampoo": eqopt.KLShampoo(0.02, precondition_every=2),
    "KLSOAP": eqopt.KLSOAP(0.02, precondition_every=2, fallback=eqopt.SGD(0.1)),
    "Shampoo": eqopt.Shampoo(0.02, precondition_every=2),
    "Kron": eqopt.Kron(0.02),
    "SOAPMuon": eqopt.SOAPMuon(0.05, precondition_every=2, weight_decay=0.1),
    "Dion2": eqopt.Dion2(0.1, fraction=0.5),
    "APOLLO": eqopt.APOLLO(0.02, 2, every=3, weight_decay=0.1),
    "LowRank": eqopt.LowRank(
        eqopt.AdamW(eqopt.schedules.WarmupCosine(0.05, 0, 100)), 2, every=3
    ),
    "AdamMini": eqopt.AdamMini(0.02),
    "Hyperball": eqopt.Hyperball(eqopt.SGD(0.02, 0.5, weight_decay=0.1)),
}
